"""Grow candidate regions, price them against Inductor's plan, and put the winners in the graph."""
