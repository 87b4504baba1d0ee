"""For the ops that have windows: functions of an image, with settings from a `Draw`."""

import keras
import numpy as np
import tensorflow as tf

raw, nn = tf.raw_ops, tf.nn


def image(r, space, channels=2):
    sizes = r.random.integers(9, 14, space) if space == 3 else r.random.integers(13, 30, space)
    return r(1, *sizes, channels)


def sliding(r, space):
    """A kernel, strides, dilations and a padding. TensorFlow allows not both of the middle two."""
    kernel, steps = (r.random.integers(1, top + 1, space).tolist() for top in (4, 3 - space // 3))
    return kernel, *r.pick((steps, [1] * space), ([1] * space, steps)), r.pick("SAME", "VALID")


def convolution(r, space):
    kernel, strides, dilations, padding = sliding(r, space)
    return nn.convolution(image(r, space), r(*kernel, 2, 3), strides, padding, None, dilations)


def explicit(r):
    """The op dilates by itself here, without SpaceToBatchND."""
    kernel, strides, dilations, _ = sliding(r, 2)
    padding = [[0, 0], *r.random.integers(0, 4, [2, 2]).tolist(), [0, 0]]
    y = nn.conv2d(image(r, 2), r(*kernel, 2, 3), strides, padding, dilations=dilations)
    return (
        y if tf.config.list_physical_devices("GPU") or max(dilations) == 1 else tf.stop_gradient(y)
    )


def grouped(r, space):
    kernel, strides, dilations, padding = sliding(r, space)
    x, filters = image(r, space, 4), r(*kernel, 2, 4)
    return keras.ops.conv(x, filters, strides, padding.lower(), "channels_last", dilations)


def channels_first(r):
    kernel, strides, _, padding = sliding(r, 2)
    x, filters = r(1, 2, 17, 20), r(*kernel, 2, 3)
    return keras.ops.conv(x, filters, strides, padding.lower(), "channels_first")


def depthwise(r, space):
    kernel, strides, dilations, padding = sliding(r, space)
    x, filters, mixing = image(r, space), r(*kernel, 2, 2), r(*[1] * space, 4, 3)
    options = strides[0], padding.lower(), "channels_last", tuple(dilations)
    return keras.ops.separable_conv(x, filters, mixing, *options)


def transposed(r, space):
    kernel, strides, _, padding = sliding(r, space)
    x = image(r, space)
    sizes = zip(x.shape[1:-1], kernel, strides, strict=True)
    least = [(n - 1) * s + (k if padding == "VALID" else 1) for n, k, s in sizes]
    shape = [1, *(least + r.random.integers(0, strides)), 3]
    return nn.conv_transpose(x, r(*kernel, 3, 2), tf.constant(shape, tf.int32), strides, padding)


def pooling(r, space, fn):
    kernel = r.random.integers(1, 5, space)
    strides = r.random.integers(1, np.minimum(kernel, 3) + 1)
    x = image(r, space)
    # Where two elements are nearly equal, TensorFlow's kernels disagree on which is the maximum.
    x += r.random.permutation(x.shape.num_elements()).reshape(x.shape) / 1000 - tf.stop_gradient(x)
    return fn(x, kernel.tolist(), strides.tolist(), r.pick("SAME", "VALID"))


def padding(r, mode):
    ends = [[0, 0], *r.random.integers(0, 5, [2, 2]).tolist(), [0, 0]]
    return tf.pad(image(r, 2), ends, mode, r.pick(0.0, 2.0) if mode == "CONSTANT" else 0)


def crop(r):
    def entry():
        return slice(r.pick(None, 1, 4), r.pick(None, -1, -3, 11, 99), r.pick(1, 1, 2, 3))

    x, rows, columns = image(r, 2), entry(), entry()
    return x[r.pick((0, rows, None, columns), (slice(None), rows, columns), (..., columns, 1))]


def resize(r, kind):
    x, options = image(r, 2), r.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    size = [
        r.pick(2 * n, 3 * n, n // 2, n // 5, int(r.random.integers(2, 70))) for n in x.shape[1:3]
    ]
    return getattr(raw, kind)(images=x, size=size, **options)


def _each(fn, /, *choices, **options):
    name = " ".join([fn.__name__, *(each.__name__ for each in options.values())])
    return {f"{name} {x}": lambda r, x=x: fn(r, x, **options) for x in choices}


SAMPLES = {
    **_each(convolution, 1, 2, 3),
    **_each(grouped, 1, 2, 3),
    **_each(depthwise, 1, 2),
    **_each(transposed, 1, 2, 3),
    **_each(pooling, 1, 2, 3, fn=nn.max_pool),
    **_each(pooling, 1, 2, 3, fn=nn.avg_pool),
    **_each(padding, "CONSTANT", "REFLECT", "SYMMETRIC"),
    **_each(resize, "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"),
    "explicit padding": explicit,
    "channels first": channels_first,
    "crop": crop,
    "wide crop": lambda r: image(r, 2)[:, r.pick(10, -2, 1) :, 9:-1],
    "wide padding": lambda r: tf.pad(image(r, 2), [[0, 0], [r.pick(0, 30), 9], [1, 12], [0, 0]]),
    "slice": lambda r: tf.slice(image(r, 2), [0, r.pick(0, 3), 2, 0], [1, 9, r.pick(-1, 7), -1]),
    "depth": lambda r: nn.depth_to_space(image(r, 2, 4), 2),
    "response": lambda r: nn.local_response_normalization(image(r, 2), 1),
}
