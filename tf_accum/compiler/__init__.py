"""Rewrites a traced step so that it works on a tile of the batch at a time. It knows no Keras."""
