"""Chooses the size of micro-batches by measuring, and runs a step again if it did not fit."""
