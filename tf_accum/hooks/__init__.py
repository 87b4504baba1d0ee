"""Hooks on the backward pass."""
