"""Losses over the pairs or triples of a batch's rows, as people write them."""

import keras
import tensorflow as tf

_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits


def _similarities(a, b):
    return tf.matmul(a, b, transpose_b=True)


def _distances(a):
    squares = tf.reduce_sum(a * a, 1, keepdims=True)
    return squares + tf.transpose(squares) - 2 * _similarities(a, a)


def _rows(a):
    return tf.shape(a)[0]


def symmetric(a, b, _):
    logits, labels = _similarities(a, b), tf.range(_rows(a))
    return _entropy(labels, logits) + _entropy(labels, tf.transpose(logits))


def symmetric_with_an_identity(a, b, _):
    logits, labels = _similarities(a, b), tf.eye(_rows(a))
    both = logits, tf.transpose(logits)
    return sum(keras.losses.categorical_crossentropy(labels, each, True) for each in both)


def symmetric_by_diagonals(a, b, _):
    logits = _similarities(a, b)
    return -tf.linalg.diag_part(tf.nn.log_softmax(logits, 0) + tf.nn.log_softmax(logits, 1))


def sigmoid(a, b, _):
    signs = 2 * tf.one_hot(tf.range(_rows(a)), _rows(a)) - 1
    return tf.reduce_sum(tf.nn.softplus(-signs * _similarities(a, b)), 1)


def supervised(a, b, labels):
    positives = tf.cast(labels[:, None] == labels, tf.float32) - tf.eye(_rows(a))
    logits = tf.linalg.set_diag(_similarities(a + b, a + b), tf.fill([_rows(a)], -1e4))
    total = -tf.reduce_sum(positives * tf.nn.log_softmax(logits), 1)
    return total / tf.maximum(tf.reduce_sum(positives, 1), 1)


def both_directions_at_once(a, b, _):
    logits = _similarities(a, b)
    return tf.reduce_sum(tf.nn.softplus(logits + tf.transpose(logits)), 1)


def hardest_triples(a, b, labels):
    distances, is_same = _distances(a + b), labels[:, None] == labels
    farthest = tf.reduce_max(tf.where(is_same, distances, 0), 1)
    return tf.nn.softplus(farthest - tf.reduce_min(tf.where(is_same, 1e4, distances), 1))


def all_triples(a, b, labels):
    distances, same = _distances(a + b), tf.cast(labels[:, None] == labels, tf.float32)
    counts = same[:, :, None] * (1 - same[:, None, :])
    margins = tf.nn.softplus(distances[:, :, None] - distances[:, None, :])
    return tf.reduce_sum(margins * counts) / tf.reduce_sum(counts)


LOSSES = [
    symmetric,
    symmetric_with_an_identity,
    symmetric_by_diagonals,
    sigmoid,
    supervised,
    both_directions_at_once,
    hardest_triples,
    all_triples,
]
