"""The tile program: how a region runs under a schedule, in SSA form."""
