"""Decides which ops run in which loop, and what is kept between loops. It makes no op."""
