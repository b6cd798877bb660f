"""Find attention in the graph, and decide who runs it."""
