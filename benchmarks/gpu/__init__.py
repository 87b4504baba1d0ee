"""Checks and times the CUDA kernels with no TensorFlow."""
