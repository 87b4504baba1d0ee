"""Switches off tf.data's autotuning, where the input pipeline is not what is tested.

Freeing an iterator waits for its autotuning thread. On a busy machine that thread often misses the
signal, and sleeps on for about as long as the iterator has lived, up to a minute.
"""

import contextlib

import tensorflow as tf

# TensorFlow passes each dataset through this, just before it makes an iterator of any kind.
_STOCK = tf.data.Dataset._apply_debug_options


def _untuned(dataset):
    options = tf.data.Options()
    options.autotune.enabled = False
    return _STOCK(dataset).with_options(options)


def switch_off():
    tf.data.Dataset._apply_debug_options = _untuned


@contextlib.contextmanager
def switched_on():
    before, tf.data.Dataset._apply_debug_options = tf.data.Dataset._apply_debug_options, _STOCK
    try:
        yield
    finally:
        tf.data.Dataset._apply_debug_options = before
