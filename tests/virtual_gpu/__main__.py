"""Run Python with the virtual GPU: `python -m tests.virtual_gpu [--target a100] examples/generate.py`.

Everything after the target goes to Python, so `-m pytest -m numerical` works too.
"""

import os
import sys

from tests.virtual_gpu import environment


def main(arguments):
    target = "h100"
    if arguments[:1] == ["--target"] and len(arguments) > 1:
        _, target, *arguments = arguments
    if not arguments or arguments[0] in ("-h", "--help", "--target"):
        sys.exit(__doc__)
    try:
        variables = environment.variables(target)
    except ValueError as error:
        sys.exit(str(error))
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | variables)


if __name__ == "__main__":
    main(sys.argv[1:])
