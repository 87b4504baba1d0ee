"""The components of the Plan stage, which decide how a batch is cut."""
