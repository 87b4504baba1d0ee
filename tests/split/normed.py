"""Models whose layers mix rows through sums."""

import keras
import numpy as np
import tensorflow as tf

from tests.split.comparing import Gauge, gauged

layers, ops = keras.layers, keras.ops
Norm = layers.BatchNormalization


def images(rows=17, side=6):
    """Their means drift, so that no micro-batch has the batch's statistics."""
    random = np.random.default_rng(0)
    x = random.normal(size=[rows, side, side, 2]) + np.linspace(-1, 2, rows)[:, None, None, None]
    return x.astype("float32"), random.normal(size=[rows, 2]).astype("float32")


def conv(filters=3):
    return layers.Conv2D(filters, 3, padding="same")


def on_images(*stack):
    return gauged(conv(), *stack, layers.GlobalAveragePooling2D(), layers.Dense(2), shape=[6, 6, 2])


def sequential(**options):
    return on_images(Norm(**options), layers.ReLU(), conv(), Gauge(), Norm(**options), conv())


class Residual(layers.Layer):
    def __init__(self, rate=0.0, **options):
        super().__init__()
        self.convs, self.norms = [conv(), conv()], [Norm(**options), Norm(**options)]
        self.gauge, self.dropout = Gauge(), layers.Dropout(rate)

    def call(self, x, training=False):
        y = ops.silu(self.norms[0](self.convs[0](x), training=training))
        y = self.convs[1](self.gauge(self.dropout(y, training=training)))
        return ops.tanh(x + self.norms[1](y, training=training))


class Subclassed(keras.Model):
    def __init__(self, blocks=2, **options):
        super().__init__()
        self.stem, self.head = conv(), layers.Dense(2)
        self.blocks = [Residual(**options) for _ in range(blocks)]

    def call(self, x, training=False):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, training=training)
        return self.head(ops.mean(x, (1, 2)))


def resnet(**options):
    model = Subclassed(**options)
    model(np.zeros([1, 6, 6, 2], "float32"))
    return model


def deep(depth, dtype="float32"):
    """For 4,096 rows, each activation takes 4 MiB in float32."""
    stack = []
    for _ in range(depth):
        stack += layers.Dense(256, dtype=dtype), Norm(dtype=dtype), layers.ReLU(dtype=dtype)
    return keras.Sequential([keras.Input([2]), *stack, layers.Dense(2, dtype=dtype)])


def with_dropout():
    return resnet(blocks=1, rate=0.3)


def functional():
    """A skip over two norms, a branch with its own, and squeeze-and-excitation."""
    given = keras.Input([6, 6, 2])
    x = Gauge()(conv()(given))
    y = Norm()(conv()(layers.Activation("silu")(Norm()(x))))
    y = y * layers.Dense(3, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    joined = layers.Concatenate()([x + y, Norm()(conv(2)(given))])
    return keras.Model(given, layers.Dense(2)(layers.GlobalAveragePooling2D()(Gauge()(joined))))


def nested():
    given = keras.Input([6, 6, 3])
    return on_images(keras.Model(given, keras.Sequential([Norm(), conv(), Gauge()])(given)), Norm())


def shared():
    given, norm, both = keras.Input([6, 6, 2]), Norm(momentum=0.5), conv(2)
    x = norm(Gauge()(both(ops.tanh(norm(both(given))))))
    return keras.Model(given, layers.Dense(2)(layers.Flatten()(x + norm(given))))


def frozen_beside_live():
    return on_images(Norm(trainable=False), conv(), Norm(), conv(), Norm(trainable=False))


def other_axes():
    return on_images(Norm(axis=1), conv(), Norm(axis=2), conv())


def no_scale_or_center():
    return on_images(Norm(scale=False), conv(), Norm(center=False), Norm(scale=False, center=False))


class Whitening(layers.Layer):
    """Sums over rows in a matrix product, and has ops on the sums that no rule knows."""

    def call(self, x):
        flat = tf.reshape(x, [-1, x.shape[-1]])
        count = tf.cast(tf.shape(flat)[0], x.dtype)
        flat -= tf.reduce_sum(flat, 0) / count
        covariance = tf.matmul(flat, flat, transpose_a=True) / count + tf.eye(x.shape[-1])
        root = tf.linalg.inv(tf.linalg.cholesky(covariance))
        return tf.reshape(tf.matmul(flat, root, transpose_b=True), tf.shape(x))


def whitened():
    return on_images(Whitening(), layers.Activation("tanh"), conv(), Gauge(), Whitening())


def masked(**options):
    stack = layers.Dense(5, "tanh"), Norm(**options), layers.Dense(4, "softmax")
    embedding = layers.Embedding(20, 6, mask_zero=True)
    return gauged(embedding, Norm(**options), *stack, shape=[8], dtype="int32")
