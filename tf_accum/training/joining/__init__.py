"""Joins the batches of a window, or the shares of all replicas, and runs them as one batch."""
