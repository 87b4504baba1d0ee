"""Fits one row into a limit: by tiles along other axes, by recomputation, and with the shelf."""
