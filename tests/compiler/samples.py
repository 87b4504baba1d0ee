"""For the ops that have rules: functions whose traces, with their gradients, hold those ops."""

import numpy as np
import tensorflow as tf

from tf_accum.compiler.rules.arithmetic import BROADCASTING, UNARY

raw, nn, image, linalg = tf.raw_ops, tf.nn, tf.image, tf.linalg
TABLE = tf.Variable(np.arange(10.0).reshape(5, 2))


class Draw:
    """Inputs from a seed. `a` to `d` are sizes that can be cut."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.a, self.b, self.c, self.d = map(int, self.random.permutation([2, 3, 4, 6]))
        self.watched = []

    def __call__(self, *shape, dtype=tf.float32):
        values = self.random.uniform(0.1, 0.9, shape)
        if dtype == tf.string:
            return tf.constant(np.char.mod("%.3f", values))
        if dtype.is_complex:
            values = values + 1j * self.random.uniform(size=shape)
        elif dtype == tf.bool:
            values = values > 0.3
        elif dtype.is_integer:
            values = 1 + 5 * values
        # As a constant, a small integer tensor would be taken for a shape.
        self.watched.append(tf.constant(values.astype(dtype.as_numpy_dtype)))
        if self.tape and dtype.is_floating:
            self.tape.watch(self.watched[-1])
        return self.watched[-1]

    def ids(self, below, *shape):
        return tf.constant(self.random.integers(below, size=shape), tf.int32)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def images(self, space=2, channels=None):
        return self(self.a, *[6] * space, channels or self.b)

    def matrices(self):
        return self(self.a, self.b, 3, 3) + 3 * tf.eye(3)

    def spread(self, **options):
        """A tensor that broadcasts to [a, b, c]."""
        return self(
            *[self.pick(n, n, 1) for n in (self.a, self.b, self.c)][self.pick(0, 0, 1) :], **options
        )


_DTYPES = {
    tf.complex64: "Angle ComplexAbs Conj Imag Real",
    tf.int32: "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift TruncateDiv",
    tf.bool: "LogicalAnd LogicalNot LogicalOr",
    tf.string: "StaticRegexReplace StringJoin StringLength StringLower StringStrip "
    "StringToHashBucketFast "
    "StringToHashBucketStrong StringToNumber StringUpper",
}
_SETTINGS = {
    "Bucketize": {"boundaries": [0.3, 0.6]},
    "Cast": {"DstT": tf.float64},
    "CheckNumerics": {"message": ""},
    "CheckNumericsV2": {"message": ""},
    "EnsureShape": {"shape": [None] * 3},
    "FakeQuantWithMinMaxVars": {"min": 0.0, "max": 1.0},
    "StaticRegexReplace": {"pattern": "1", "rewrite": "x"},
    "StringToHashBucketFast": {"num_buckets": 9},
    "StringToHashBucketStrong": {"num_buckets": 9, "key": [1, 2]},
}


def elementwise(kind):
    def sample(r):
        dtype = next((k for k, names in _DTYPES.items() if kind in names.split()), tf.float32)
        op, settings = getattr(raw, kind), _SETTINGS.get(kind, {})
        x, r.tape = r(r.a, r.b, r.c, dtype=dtype), None
        if kind in ("AddN", "StringJoin"):
            return op(inputs=[x, r(r.a, r.b, r.c, dtype=dtype)])
        if kind == "SelectV2":
            return op(condition=r.spread(dtype=tf.bool), t=r.spread(), e=x)
        if kind == "ClipByValue":
            return op(t=x, clip_value_min=0.3, clip_value_max=0.7)
        if kind == "Identity":  # It stays only where it waits for a check.
            with tf.control_dependencies([raw.Assert(condition=True, data=[0])]):
                return tf.stop_gradient(op(input=x))
        arguments = tf.compat.v1.get_default_graph().op_def_for_type(kind).input_arg
        names = [each.name for each in arguments if each.name not in settings]
        is_even = "Grad" in kind or kind == "ApproximateEqual"
        others = [r(*x.shape) if is_even else r.spread(dtype=dtype) for _ in names[1:]]
        x = {"Acosh": lambda: x + 1, "Polygamma": lambda: tf.round(x), "Zeta": lambda: x + 1}.get(
            kind, lambda: x
        )()
        return tf.stop_gradient(op(**dict(zip(names, [x, *others], strict=True)), **settings))

    return sample


def reduction(fn, dtype=tf.float32):
    return lambda r: [
        fn(r(r.a, r.b, r.c, dtype=dtype), axes, r.pick(True, False))
        for axes in (r.pick(0, 1, -1), [0, 2], None)
    ]


def convolution(r, space):
    x, groups = r.images(space, 4), r.pick(1, 2) if space == 2 else 1
    filters = r(*[2] * space, 4 // groups, 6)
    y = nn.convolution(x, filters, r.pick(1, 2), r.pick("SAME", "VALID"))
    return y if groups == 1 else tf.stop_gradient(y)


def pooling(fn, space):
    def sample(r):
        x = r.images(space)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x, 2, r.pick(1, 2), "SAME") ** 2
        return tape.gradient(y, x)

    return sample


def resize(method, **options):
    return lambda r: image.resize(r.images(), [4, 8], method, **options)


def draw(fn, dtype, **options):
    def sample(r):
        shapes = [r.a, r.b], [1, r.a, 5], [r.c]
        return [fn(shape, [r.a, 7], dtype=dtype, **options) for shape in shapes]

    return sample


def lookup(r):
    with tf.init_scope():
        keys = tf.constant([1, 2, 3], tf.int64)
        r.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, 7 * keys), -1)
    return r.table.lookup(r(r.a, r.b, dtype=tf.int64))


def frozen_norm(r):
    settings = [r(r.b) for _ in range(4)]
    return tf.compat.v1.nn.fused_batch_norm(r.images(), *settings, is_training=False)[0]


def complexes(r, *shape):
    return r(r.a, r.b, *shape, dtype=tf.complex64)


SAMPLES = {
    **{kind: elementwise(kind) for kind in [*UNARY, *BROADCASTING]},
    "broadcasts": lambda r: r.spread() * r(r.a, r.b, r.c) + r.spread(),
    "unknown broadcasts": lambda r: tf.linalg.matmul(r(r.b, r.c, 2), r(r.a, 1, 2, r.d)),
    "sum to": lambda r: tf.broadcast_to(r(r.b, 1), [r.a, r.b, r.c]),
    "select": lambda r: raw.Select(condition=r(r.a, dtype=tf.bool), x=r(r.a, r.b), y=r(r.a, r.b)),
    "bitcast": lambda r: tf.bitcast(r(r.a, r.b, dtype=tf.int64), tf.int32),
    "bias": lambda r: nn.bias_add(r(r.a, r.b, r.c), r(r.c)),
    "bias first": lambda r: nn.bias_add(r(r.a, r.b, r.c, r.d), r(r.b), "NCHW"),
    **{
        fn.__name__: reduction(fn)
        for fn in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
    },
    "product": lambda r: tf.stop_gradient(tf.reduce_prod(r(r.a, r.b, r.c), 1)),
    "norm": reduction(tf.math.reduce_euclidean_norm),
    "all": reduction(tf.reduce_all, tf.bool),
    "any": reduction(tf.reduce_any, tf.bool),
    "mean of integers": reduction(tf.reduce_mean, tf.int32),
    "places": lambda r: [fn(r(r.a, r.b, r.c), r.pick(0, 1, 2)) for fn in (tf.argmax, tf.argmin)],
    "squares": lambda r: nn.l2_loss(r(r.a, r.b)),
    "matmul": lambda r: tf.matmul(r(r.a, r.b), r(r.c, r.b), transpose_b=True),
    "batched matmul": lambda r: [
        raw.BatchMatMul(x=r(r.a, r.b, r.c), y=r(r.a, r.b, r.d), adj_x=True),
        tf.stop_gradient(raw.BatchMatMulV3(x=r(r.a, r.b, r.c), y=r(r.c, r.d), Tout=tf.float32)),
    ],
    "einsum": lambda r: [
        tf.einsum("a...b,cb->...ca", r(r.a, r.d, r.b), r(r.c, r.b)),
        tf.stop_gradient(tf.einsum("aab,bc->ac", r(r.a, r.a, r.b), r(r.b, r.c))),
    ],
    "scans": lambda r: [
        fn(r(r.a, r.b, r.c), r.pick(0, 1, -1))
        for fn in (tf.cumsum, tf.math.cumprod, tf.math.cumulative_logsumexp)
    ],
    "turns": lambda r: [tf.reverse(r(r.a, r.b), [1]), tf.roll(r(r.a, r.b, r.c), [1, 2], [0, 2])],
    "softmax": lambda r: [fn(r(r.a, r.b, r.c)) for fn in (nn.softmax, nn.log_softmax)],
    "colours": lambda r: tf.stop_gradient(
        [
            image.hsv_to_rgb(image.rgb_to_hsv(r.images(channels=3))),
            image.adjust_hue(image.adjust_saturation(r.images(channels=3), 0.5), 0.1),
            image.adjust_contrast(r.images(channels=3), 0.3),
        ]
    ),
    "spectra": lambda r: [
        tf.signal.ifft(tf.signal.fft(complexes(r, 4))),
        tf.signal.ifft2d(tf.signal.fft2d(complexes(r, 4, 4))),
        tf.stop_gradient(tf.signal.irfft(tf.signal.rfft(r(r.a, r.b, 4)))),
        tf.stop_gradient(tf.signal.irfft2d(tf.signal.rfft2d(r(r.a, 4, 4)))),
    ],
    "matrices": lambda r: [
        tf.stop_gradient(fn(r.matrices()))
        for fn in (
            linalg.cholesky,
            linalg.inv,
            linalg.det,
            linalg.slogdet,
            linalg.qr,
            linalg.diag_part,
            linalg.diag,
        )
    ],
    "bands": lambda r: linalg.band_part(r.matrices(), 1, 0),
    "solves": lambda r: [
        tf.stop_gradient(linalg.solve(r.matrices(), r(r.a, r.b, 3, 2))),
        tf.stop_gradient(linalg.triangular_solve(r.matrices(), r(r.b, 3, 2))),
    ],
    "top": lambda r: tf.stop_gradient(tf.math.top_k(r(r.a, r.b, 6), 2).values),
    "entropies": lambda r: [
        raw.SoftmaxCrossEntropyWithLogits(features=r(r.a, r.b), labels=r(r.a, r.b))[0],
        nn.sparse_softmax_cross_entropy_with_logits(r.ids(r.b, r.a), r(r.a, r.b)),
        tf.math.in_top_k(r.ids(r.b, r.a), r(r.a, r.b), 1),
    ],
    "searches": lambda r: [
        tf.searchsorted(tf.cumsum(r(r.a, 4), 1), r(r.a, r.b), side) for side in ("left", "right")
    ],
    "reshapes": lambda r: [
        tf.reshape(r(r.a, r.b, r.c), shape)
        for shape in (
            [-1, r.c],
            [r.a, -1],
            [1, r.a, 1, r.c, r.b],
            [r.b, r.a, r.c],
            [r.c * r.b, r.a],
        )
    ],
    "transposes": lambda r: [
        tf.transpose(r(r.a, r.b, r.c), r.random.permutation(3)),
        tf.transpose(complexes(r), conjugate=True),
    ],
    "new axes": lambda r: [
        tf.expand_dims(r(r.a, r.b), r.pick(0, 1, -1)),
        tf.one_hot(r.ids(4, r.a, r.b), 4, axis=r.pick(0, 1, -1)),
        tf.stack([r(r.a, r.b), r(r.a, r.b)], r.pick(0, 1, -1)),
    ],
    "squeezes": lambda r: [tf.squeeze(r(r.a, 1, r.b, 1), axes) for axes in (None, [-1])],
    "joins": lambda r: tf.concat([r(r.a, r.b, r.c), r(r.a, 2, r.c)], r.pick(1, -2)),
    "splits": lambda r: [*tf.split(r(r.a, 4, r.b), 2, 1), *tf.split(r(r.a, 4, r.b), [1, 3], -2)],
    "indexing": lambda r: [
        r(r.a, r.b, r.c)[index]
        for index in (
            np.s_[:, 1:],
            np.s_[..., None, 0],
            np.s_[::-1, :99],
            np.s_[1, None, ::2],
            np.s_[: r.a, : r.b - 1],
        )
    ],
    "slice": lambda r: tf.slice(r(r.a, r.b, r.c), [0, 1, 0], [-1, r.b - 1, r.c]),
    "pads": lambda r: [
        tf.pad(r(r.a, r.b, r.c), [[0, 0], [1, 0], [0, 0]], *mode)
        for mode in ([], ["REFLECT"], ["CONSTANT", 2.0])
    ],
    "fill": lambda r: raw.Fill(dims=[r.a, r.b], value=r()),
    "uniform": draw(tf.random.stateless_uniform, tf.float32),
    "wide uniform": draw(tf.random.stateless_uniform, tf.float64),
    "narrow normal": draw(tf.random.stateless_normal, tf.float16),
    "normal": draw(tf.random.stateless_normal, tf.float32),
    "truncated": draw(tf.random.stateless_truncated_normal, tf.float32),
    "integers": draw(tf.random.stateless_uniform, tf.int32, maxval=9),
    "bits": draw(tf.random.stateless_uniform, tf.int64, minval=None),
    "tile": lambda r: tf.tile(r(r.a, r.b, 1), [1, r.c, r.d]),
    "gathers": lambda r: [
        tf.gather(r(5, r.a), r.ids(5, r.b, r.c)),
        tf.gather(r(r.a, 5, r.b), r.ids(5, r.c), axis=1),
        tf.gather(r(r.a, 5, r.b), r.ids(5, r.a, r.c), batch_dims=1),
        tf.gather(r(r.a, r.b, 5), r.ids(5, r.a, r.b, r.c), batch_dims=2),
        tf.gather(r(r.a, r.b, 5), r.ids(5, r.a, r.c), axis=2, batch_dims=1),
    ],
    "variable": lambda r: tf.gather(TABLE, r.ids(5, r.a, r.b)),
    "table": lookup,
    "gather_nd": lambda r: tf.gather_nd(r(3, 3, r.a), r.ids(3, r.b, r.c, 2)),
    "segments": lambda r: tf.math.unsorted_segment_sum(r(r.a, r.b, r.c), r.ids(4, r.a, r.b), 4),
    "counts": lambda r: [
        raw.Bincount(arr=r.ids(4, r.a, r.b), size=4, weights=r(r.a, r.b, dtype=tf.int32)),
        raw.DenseBincount(input=r.ids(4, r.a, r.b), size=4, weights=tf.zeros([0])),
        raw.DenseBincount(input=r.ids(4, 6), size=4, weights=tf.zeros([0]), binary_output=True),
    ],
    "sequences": lambda r: tf.reverse_sequence(r(r.a, 4, r.b), r.ids(5, r.b), 1, 2),
    "shapes": lambda r: [
        raw.Shape(input=r(r.a, r.b)),
        raw.Size(input=r(r.a, r.b)),
        raw.Rank(input=r(r.a)),
    ],
    "convolution": lambda r: [
        convolution(r, 2),
        nn.conv2d(r.images(), r(1, 2, r.b, r.c), 1, "SAME"),
    ],
    "volumes": lambda r: convolution(r, 3),
    "depthwise": lambda r: nn.depthwise_conv2d(r.images(), r(2, 2, r.b, 2), [1] * 4, "SAME"),
    "any convolution": lambda r: tf.stop_gradient(
        raw.Conv(input=r.images(), filter=r(2, 2, r.b, 2), strides=[1] * 4, padding="SAME")
    ),
    "maxima": pooling(nn.max_pool2d, 2),
    "maxima of volumes": pooling(nn.max_pool3d, 3),
    "averages": pooling(nn.avg_pool2d, 2),
    "averages of volumes": pooling(nn.avg_pool3d, 3),
    **{method: resize(method) for method in ("bicubic", "bilinear", "lanczos3", "nearest")},
    "area": lambda r: tf.stop_gradient(resize("area")(r)),
    "depth": lambda r: nn.depth_to_space(r.images(channels=4), 2),
    "patches": lambda r: [
        tf.stop_gradient(image.extract_patches(r.images(), [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME")),
        tf.stop_gradient(tf.extract_volume_patches(r.images(3), [1, 2, 2, 2, 1], [1] * 5, "SAME")),
        tf.stop_gradient(nn.dilation2d(r.images(), r(2, 2, r.b), [1] * 4, "SAME", "NHWC", [1] * 4)),
    ],
    "local norm": lambda r: nn.local_response_normalization(r.images(), 1),
    "warps": lambda r: [
        tf.stop_gradient(
            op(
                images=r.images(),
                transforms=r(count, 8),
                output_shape=[4, 4],
                interpolation="NEAREST",
                **more,
            )
        )
        for op, count, more in (
            (raw.ImageProjectiveTransformV2, 1, {}),
            (raw.ImageProjectiveTransformV3, r.a, {"fill_value": 0.0}),
        )
    ],
    "frozen norm": frozen_norm,
}
