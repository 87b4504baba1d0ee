"""The components of the Update stage, which move the weights when a window is full."""
