"""Proves that the gradients of several batches add up to that of the joined batch."""
