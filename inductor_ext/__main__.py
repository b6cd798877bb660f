"""`python -m inductor_ext`: the command line, for a checkout that is not installed."""

import sys

from inductor_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
