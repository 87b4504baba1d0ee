"""Hooks that decide how activations are kept between the forward and the backward pass."""

from tf_accum.saved_tensors.disk import save_on_disk
from tf_accum.saved_tensors.hooks import SavedTensorsHooks, saved_tensors_hooks
from tf_accum.saved_tensors.pairs import save_as_bfloat16, save_as_int8, save_on_host

__all__ = [
    "SavedTensorsHooks",
    "save_as_bfloat16",
    "save_as_int8",
    "save_on_disk",
    "save_on_host",
    "saved_tensors_hooks",
]
