"""Where the backend meets Inductor. No other package imports `torch._inductor`."""
