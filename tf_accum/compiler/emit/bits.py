"""Packs a mask into one bit for each element, and unpacks it.

The mask is cut into eight equal parts, and part `k` becomes bit `k` of each byte. Those bytes are
worked on eight at a time, as int64, which is faster and has kernels on every device.
"""

import numpy as np
import tensorflow as tf

_PLACES = np.arange(8, dtype=np.int64)[:, None]
# For each part, a word with that part's bit set in every byte.
_SELECTORS = np.repeat(1 << _PLACES, 8, axis=1).astype(np.uint8).view(np.int64)


def pack(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the words, and the mask's shape."""
    shape = tf.shape(mask, tf.int64)
    flat = tf.reshape(tf.cast(mask, tf.uint8), [-1])
    flat = tf.pad(flat, [[0, -tf.reduce_prod(shape) % 64]])
    parts = tf.bitcast(tf.reshape(flat, [8, -1, 8]), tf.int64)
    return tf.reduce_sum(tf.bitwise.left_shift(parts, _PLACES), 0), shape


def unpack(words: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    parts = tf.bitcast(tf.bitwise.bitwise_and(words, _SELECTORS), tf.uint8)
    flat = tf.reshape(tf.cast(parts, tf.bool), [-1])
    return tf.reshape(flat[: tf.reduce_prod(shape)], shape)
