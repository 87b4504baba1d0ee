"""Runs a model's own step on one micro-batch, and reports what it did."""
