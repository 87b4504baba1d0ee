"""Follows the terms of a loss: to pool them over replicas, and for micro-batches' hooks."""
