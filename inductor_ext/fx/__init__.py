"""Read ATen's graph: views, sizes, pointwise ops, products, reductions and writes."""
