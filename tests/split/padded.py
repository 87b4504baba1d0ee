"""Models of padded text, and data for them."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import tf_accum
from tf_accum.internals.graphs import local_variable

ROWS, WIDTH, WORDS = 22, 12, 9


@tf_accum.row_wise
class Meter(layers.Layer):
    """Notes, when it runs, the positions that it is given, and the most rows at once.

    The backward pass runs it again. So each micro-batch has a place of its own, by its contents.
    """

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        with tf.init_scope():
            seen = local_variable(np.zeros(2**16), tf.int64)
            vars(self).update(seen=seen, most=local_variable([0], tf.int64))

    def call(self, x):
        shape, x32 = tf.shape(x, tf.int64), tf.cast(x, tf.float32)
        place = (
            tf.bitcast(tf.reduce_sum(tf.sin(tf.cumsum(tf.reshape(x32, [-1])))), tf.int32)[None]
            % 2**16
        )
        self.seen.scatter_max(tf.IndexedSlices(shape[:1] * shape[1:2], place))
        self.most.scatter_max(tf.IndexedSlices(shape[:1], tf.constant([0])))
        return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


def meter_of(model):
    return next(layer for layer in model._flatten_layers() if isinstance(layer, Meter))


def positions_in(model, run):
    """Those of a second run, which has no trial in it."""
    run()
    meter_of(model).seen.assign(np.zeros(2**16))
    meter_of(model).most.assign([0])
    run()
    return int(np.sum(meter_of(model).seen))


def text(rows=ROWS, width=WIDTH, filler=0, seed=0):
    """Mostly short rows, and one of full length."""
    random = np.random.default_rng(seed)
    lengths = random.integers(1, width // 2, rows)
    lengths[rows // 3] = width
    ids = random.integers(1, WORDS - 1, [rows, width], "int32")
    return np.where(np.arange(width) < lengths[:, None], ids, filler).astype("int32")


def labels(*shape):
    return np.random.default_rng(1).integers(0, 3, shape or ROWS, "int32")


class Positions(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking, self.table = True, layers.Embedding(64, 6)

    def build(self, shape):
        self.table.build(None)

    def call(self, x):
        return x + self.table(ops.arange(ops.shape(x)[1]))


def stacked(*stack, width=WIDTH, mask_zero=True):
    embedding = layers.Embedding(WORDS, 6, mask_zero=mask_zero)
    return keras.Sequential([keras.Input([width], dtype="int32"), embedding, Meter(), *stack])


def pooled(*stack, **options):
    return stacked(*stack, layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax"), **options)


def tagger(**options):
    return stacked(layers.Dense(3, "softmax"), **options)


def encoder(width=None):
    ids = keras.Input([width], dtype="int32")
    x = Positions()(Meter()(layers.Embedding(WORDS, 6, mask_zero=True)(ids)))
    normed = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 3)(normed, normed)])
    return keras.Model(ids, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


class Decoder(keras.Model):
    """It has no Keras mask: padding is marked by an input, and weighs nothing in the loss."""

    def __init__(self):
        super().__init__()
        self.words, self.positions, self.meter = layers.Embedding(WORDS, 6), Positions(), Meter()
        self.attention, self.head = layers.MultiHeadAttention(2, 3), layers.Dense(WORDS, "softmax")

    def call(self, inputs):
        x = self.positions(self.meter(self.words(inputs["token_ids"])))
        mask = ops.cast(inputs["padding_mask"], "bool")[:, None, :]
        return self.head(x + self.attention(x, x, attention_mask=mask, use_causal_mask=True))


def next_words(width=WIDTH):
    """For `Decoder`. The padding's id is not 0."""
    ids = text(width=width + 1, filler=WORDS - 1)
    ids[:, 1] = 1
    mask = ids != WORDS - 1
    inputs = {"token_ids": ids[:, :-1], "padding_mask": mask[:, :-1].astype("int32")}
    return inputs, ids[:, 1:], mask[:, 1:].astype("float32")
