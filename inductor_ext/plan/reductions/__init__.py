"""Grow regions around reductions, and take those that lose nothing."""
