"""Released programs may import the names of `tf_accum.saved_tensors` from here."""

from tf_accum.saved_tensors import *  # noqa: F403
