"""Windows, and the components of the Accumulate stage, which hold them."""
