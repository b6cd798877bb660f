"""Compile a kernel for a target, read what it uses, and launch it."""
