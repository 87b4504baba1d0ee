"""Exact gradient accumulation for TensorFlow and Keras."""
