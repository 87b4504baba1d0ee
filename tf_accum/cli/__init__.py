"""The `tf-accum` command."""
