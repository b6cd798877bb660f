"""Check and time work on a GPU, in processes that may die. The commands and the benchmarks share this."""
