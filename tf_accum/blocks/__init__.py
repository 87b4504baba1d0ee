"""Runs the row-wise parts of a layer's call in micro-batches, and again for their gradients."""
