"""Rewrites for operands that are narrow or packed in memory."""
