"""Check each form of kernel on a GPU, time it, and fit the cost model: `inductor-ext calibrate`."""
