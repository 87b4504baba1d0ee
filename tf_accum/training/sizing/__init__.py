"""Chooses the size of micro-batches from a prediction, and runs a step again if it did not fit."""
