"""Edit the graph: put launches in, and tidy it so that regions can grow."""
