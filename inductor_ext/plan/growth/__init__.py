"""Grow a region around a product or a reduction. Nothing here changes the graph."""
