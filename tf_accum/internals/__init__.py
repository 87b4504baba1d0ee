"""TensorFlow's private names. `tests/test_internals.py` fails if one moves."""
