"""Run the text of a kernel on the CPU."""
