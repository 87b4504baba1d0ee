"""Chooses the size of micro-batches by measuring, and undoes a step that is to run again."""
