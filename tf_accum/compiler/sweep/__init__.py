"""Cuts the work on an image or a volume into tiles with halos, along all its axes."""
