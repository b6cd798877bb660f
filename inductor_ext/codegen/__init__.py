"""From a region to a checked binary: its strategy and schedule, and the stages in order."""
