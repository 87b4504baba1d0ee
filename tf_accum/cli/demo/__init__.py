"""`tf-accum demo`: a small CNN, trained in micro-batches on real images."""
