"""Traces the calls of layers, losses and metrics, in either Keras."""
