"""Builds the TensorFlow ops that carry out a schedule."""
