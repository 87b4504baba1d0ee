"""`verify`: compares our step with plain Keras's, on the user's own model and data."""
