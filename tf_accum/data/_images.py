"""Decodes an image's bytes to the channels asked for.

TensorFlow's decoders each convert to some numbers of channels only, and misread a few layouts in
silence. So each format is decoded as it is read right, and converted here. All of it is graph ops,
which can be saved with a model and sent to a worker.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

# ITU-R 601 luma, in the 15-bit steps that libpng uses. They add up to 1, so greys stay as they are.
_LUMA = (9797, 19234, 3737)


_Decoder = Callable[[tf.Tensor], tf.Tensor]


@tf.autograph.experimental.do_not_convert
def decode(data: tf.Tensor, channels: int) -> tf.Tensor:
    """Returns float32 `[height, width, channels]` in [0, 1]; of an animation, the first frame."""
    return tf.ensure_shape(_decoder(channels)(tf.ensure_shape(data, [])), [None, None, channels])


@functools.cache
def _decoder(channels: int) -> _Decoder:
    formats = {b"\xff\xd8": _jpeg, b"\x89P": _png, b"BM": _bmp, b"GI": _gif, b"RIFF": _webp}
    chosen: _Decoder = functools.partial(_as_stored, channels=channels)
    for magic, decoder in reversed(formats.items()):
        chosen = _if_it_starts(magic, functools.partial(decoder, channels=channels), chosen)
    return chosen


def _if_it_starts(magic: bytes, then: _Decoder, otherwise: _Decoder) -> _Decoder:
    """Not `tf.cond`, whose ops take time even in the branch that is not taken."""
    signature = [tf.TensorSpec([], tf.string)]
    branches = [
        tf.function(branch, signature, autograph=False).get_concrete_function()
        for branch in (then, otherwise)
    ]

    def choose(data: tf.Tensor) -> tf.Tensor:
        matches = tf.strings.substr(data, 0, len(magic)) == magic
        if tf.executing_eagerly():  # Where the op would never return.
            return branches[0 if matches else 1](data)
        for branch in branches:
            branch.add_to_graph()
        return tf.raw_ops.If(
            cond=matches,
            input=[data],
            Tout=[tf.float32],
            then_branch=branches[0],
            else_branch=branches[1],
        )[0]

    return choose


def _jpeg(data: tf.Tensor, channels: int) -> tf.Tensor:
    def from_colour() -> tf.Tensor:
        return _convert(_pixels(data, 3), channels)

    if channels != 1:
        return from_colour()
    # Other JPEGs store their grey, which saves decoding the colours.
    is_cmyk = tf.io.extract_jpeg_shape(data)[2] == 4
    return tf.cond(is_cmyk, from_colour, lambda: _scale(_pixels(data, 1)))


def _png(data: tf.Tensor, channels: int) -> tf.Tensor:
    depth, colour_type = _bytes(data, 24, 1), _bytes(data, 25, 1)

    def at_depth(dtype: tf.DType) -> tf.Tensor:
        def direct() -> tf.Tensor:
            return _scale(_pixels(data, channels, dtype))

        if channels != 1:
            return direct()
        # Colour is converted here, since libpng's grey depends on whether the file states a gamma.
        return tf.cond(colour_type == b"\0", direct, lambda: _convert(_pixels(data, 3, dtype), 1))

    def whole_bytes() -> tf.Tensor:
        return tf.cond(depth == b"\x10", lambda: at_depth(tf.uint16), lambda: at_depth(tf.uint8))

    def few_greys() -> tf.Tensor:
        image = at_depth(tf.uint8)
        return tf.concat([image[..., :3], tf.math.ceil(image[..., 3:])], -1)

    def few_bits() -> tf.Tensor:
        """The alpha that TensorFlow adds to these is 1, 3 or 15, in place of 255."""
        return tf.cond(colour_type == b"\0", few_greys, lambda: _as_stored(data, channels))

    if channels != 4:
        return whole_bytes()
    return tf.cond(tf.reduce_any(depth == [b"\1", b"\2", b"\4"]), few_bits, whole_bytes)


def _bmp(data: tf.Tensor, channels: int) -> tf.Tensor:
    header_size = _numbers(data, 14, 1, tf.int32)[0]
    bits = _numbers(data, 28, 1, tf.uint16)[0]
    compression = _numbers(data, 30, 1, tf.int32)[0]
    # Compression 3 means that the file says where each colour's bits are.
    is_bgr = tf.reduce_all(_numbers(data, 54, 3, tf.int32) == [0xFF0000, 0xFF00, 0xFF])
    is_plain = (compression == 0) | ((compression == 3) & (bits == 32) & is_bgr)
    data = _only_if(
        (header_size >= 40) & is_plain & tf.reduce_any(bits == [8, 24, 32]),
        data,
        "Cannot read this BMP: only an uncompressed palette BMP of 8 bits a pixel, or a BMP of 24 "
        "or 32 in the usual order, with a Windows header. Save the image as a PNG.",
    )

    def from_palette() -> tf.Tensor:
        palette = tf.reshape(_numbers(data, 14 + header_size, 1024, tf.uint8), [256, 4])
        indices = tf.cast(_pixels(data, 0)[..., 0], tf.int32)
        return _convert(tf.gather(tf.cast(palette[:, 2::-1], tf.uint8), indices), channels)

    def from_colours() -> tf.Tensor:
        pixels = _pixels(data, 4)
        # Many programs leave a pixel's fourth byte at zero, and do not mean it as alpha.
        alpha = _scale(pixels[..., 3:])
        return _convert(pixels[..., :3], channels, lambda: _or_opaque(alpha))

    return tf.cond(bits == 8, from_palette, from_colours)


def _or_opaque(alpha: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.reduce_any(alpha > 0), alpha, 1.0)


def _gif(data: tf.Tensor, channels: int) -> tf.Tensor:
    def alpha() -> tf.Tensor:
        """Transparent pixels come out as 0, so decode again with a palette that is all ones."""
        flags = _numbers(data, 10, 1, tf.uint8)[0]
        size = tf.where(flags >= 128, tf.bitwise.left_shift(6, flags % 8), 0)
        ones = tf.strings.substr(b"\x01" * 768, 0, size)
        rest = _bytes(data, 13 + size, -1)
        painted = _pixels(tf.strings.join([tf.strings.substr(data, 0, 13), ones, rest]), 3)
        painted = tf.reduce_max(tf.cast(painted, tf.float32), -1, keepdims=True)
        return _only_if(
            (tf.reduce_max(painted) <= 1) | (tf.reduce_min(painted) > 0),
            tf.minimum(painted, 1),
            "Cannot tell black from transparent in a GIF whose first frame has a palette of its "
            "own. Use `channels=3`, or save the image as a PNG.",
        )

    return _convert(_pixels(data, 3), channels, alpha)


def _webp(data: tf.Tensor, channels: int) -> tf.Tensor:
    """Has an animation's header say that it has alpha.

    TensorFlow 2.20 and 2.21 write four channels anyway, past the end of a buffer for three.
    """
    flags = _numbers(data, 20, 1, tf.uint8)[0]
    is_animated = (_bytes(data, 12, 4) == b"VP8X") & (tf.bitwise.bitwise_and(flags, 0x02) > 0)
    with_alpha = tf.strings.substr(bytes(range(256)), tf.bitwise.bitwise_or(flags, 0x10), 1)
    marked = tf.strings.join([_bytes(data, 0, 20), with_alpha, _bytes(data, 21, -1)])
    return _as_stored(tf.where(is_animated, marked, data), channels)


def _as_stored(data: tf.Tensor, channels: int) -> tf.Tensor:
    """Converts from the file's own channels: grey or RGB, with or without alpha."""
    pixels = _pixels(data, 0)
    stored = tf.shape(pixels)[-1]
    colour = tf.gather(pixels, tf.where(stored < 3, 0, [0, 1, 2]), axis=-1)
    return _convert(
        colour, channels, lambda: tf.where(stored % 2 == 0, _scale(pixels[..., -1:]), 1.0)
    )


def _convert(
    colour: tf.Tensor, channels: int, alpha: Callable[[], tf.Tensor] | None = None
) -> tf.Tensor:
    """Takes RGB integers. `alpha` is called only if it is needed, and None means opaque."""
    if channels == 1:
        luma = tf.reduce_sum(tf.cast(colour, tf.int32) * _LUMA, -1, keepdims=True)
        colour = tf.cast(luma // sum(_LUMA), colour.dtype)
    image = _scale(colour)
    if channels != 4:
        return image
    return tf.concat([image, alpha() if alpha else tf.ones_like(image[..., :1])], -1)


def _pixels(data: tf.Tensor, channels: int, dtype: tf.DType = tf.uint8) -> tf.Tensor:
    return tf.io.decode_image(data, channels, dtype, expand_animations=False)


def _scale(pixels: tf.Tensor) -> tf.Tensor:
    return tf.image.convert_image_dtype(pixels, tf.float32)


def _bytes(data: tf.Tensor, start: int | tf.Tensor, size: int) -> tf.Tensor:
    """A file that is too short is left for the decoder to refuse."""
    return tf.strings.substr(data, tf.minimum(start, tf.strings.length(data)), size)


def _numbers(data: tf.Tensor, start: int | tf.Tensor, count: int, dtype: tf.DType) -> tf.Tensor:
    """Returns little-endian numbers from the file as int32, with zeros past its end."""
    size = count * dtype.size
    padded = tf.strings.substr(tf.strings.join([_bytes(data, start, size), bytes(size)]), 0, size)
    return tf.reshape(tf.cast(tf.io.decode_raw(padded, dtype), tf.int32), [count])


def _only_if(condition: tf.Tensor, value: tf.Tensor, message: str) -> tf.Tensor:
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(value)
