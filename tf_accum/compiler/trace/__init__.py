"""Turns a Python function into a `Graph`."""
