"""Speed, memory and accuracy on a GPU, beside eager and Inductor. See docs/benchmarks.md."""
