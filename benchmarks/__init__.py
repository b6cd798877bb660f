"""Speed, memory and accuracy on a GPU, beside eager and Inductor. See docs/benchmarks.md."""

import time

IMPORTED_AT = time.monotonic()
"""The command's time limit counts from here, since importing torch takes seconds."""
