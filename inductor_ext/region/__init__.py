"""What a kernel computes, as data. Nothing here knows of FX."""
