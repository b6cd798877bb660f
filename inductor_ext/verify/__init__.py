"""For the option `verify`: compute a region with ATen, and compare a kernel's result with that."""
