"""Grow regions around matmuls, and choose among them and the vendor's library."""
