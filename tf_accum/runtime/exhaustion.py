"""Tells running out of memory from other errors. A GPU reports it under several classes."""

import re

import tensorflow as tf

_SIGNS = re.compile(
    "|".join(
        [
            # Autotuners and cuDNN's wrappers quote the allocator's error within their own.
            "RESOURCE_EXHAUSTED|Out of memory while|OOM when allocating",
            "Failed to allocate (request for|requested memory|the requested|scratch|work area)",
            "Failed to allocate memory for convolution|_STATUS_ALLOC_FAILED|_ERROR_OUT_OF_MEMORY",
            "Dst tensor is not initialized",  # A copy to the device.
            "Failed to call (Do|Then)Rnn(Forward|Backward)",  # It drops the allocator's error.
        ]
    )
)
_VAGUE = tf.errors.UnknownError, tf.errors.InternalError, tf.errors.NotFoundError


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
        return True
    return isinstance(error, _VAGUE) and bool(_SIGNS.search(error.message))
