"""Predicts the memory that a schedule takes, from its graph alone. It runs no op."""
