"""What `benchmarks.fit` is made of: the timings, the regression, and rewriting a target."""
