"""The kernels that are explicit about shared memory and waiting, and so are written in Gluon."""
