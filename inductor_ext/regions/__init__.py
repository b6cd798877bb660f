"""From an FX graph to regions: what each kernel computes, as data."""
