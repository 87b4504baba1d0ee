"""The adapter for Keras 3. `tests/test_internals.py` fails if one of its names moves."""
