"""Finds what a batch counts for in a window of several: what its loss has divided by."""
