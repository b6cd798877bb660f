"""From region to region, and from a region to its loops and its problem. Nothing here knows of FX."""
