"""`trim_padding`: finds a batch's padding, and checks that the model ignores it."""
