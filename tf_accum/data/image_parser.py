"""A parser for image classification."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import flags
from tf_accum.data import _checks, _images
from tf_accum.data._inference import class_or_instance_method
from tf_accum.data.parser import Parser


class ImageClassificationParser(Parser):
    """Gives `(image, label)`: float32 `[height, width, channels]`, and the label as it came.

    An image is a tensor, with or without a channel axis, or the bytes of a PNG, JPEG, GIF or BMP.
    uint8 and uint16 pixels are scaled to [0, 1]; floats keep their values. EXIF orientation is not
    applied.

    Args:
        image_key: The feature that holds the image.
        label_key: The feature that holds the label.
        size: `(height, width)` to resize to. Needed where images differ in size.
        channels: What to convert image bytes to: 1 for grey, 3 for RGB or 4 for RGBA. A tensor
            keeps its own channels.
        max_shift: In training, move each image by up to this many pixels along each axis, and fill
            the gap with zeros.
        flip: In training, mirror half of the images from left to right.

    Example:
        >>> parser = tf_accum.ImageClassificationParser(size=(32, 32), max_shift=4, flip=True)
        >>> parser.inference_fn(tf.zeros([48, 64, 3], tf.uint8)).shape
        TensorShape([32, 32, 3])
    """

    def __init__(
        self,
        *,
        image_key: str = "image",
        label_key: str = "label",
        size: Sequence[int] | None = None,
        channels: int = 3,
        max_shift: int = 0,
        flip: bool = False,
    ) -> None:
        if size is not None:
            if not isinstance(size, Sequence | tf.TensorShape) or len(size) != 2:
                raise ValueError(f"`size` must be (height, width), but is {size!r}.")
            size = [_checks.integer("size", side, minimum=1) for side in size]
        if channels not in (1, 3, 4):
            raise ValueError(f"`channels` must be 1, 3 or 4, but is {channels!r}.")
        flags.check(flip=flip)
        self._image_key = image_key
        self._label_key = label_key
        self._size = size
        self._channels = channels
        self._max_shift = _checks.integer("max_shift", max_shift, minimum=0)
        self._flip = flip

    def _parse_train_data(self, decoded_tensors: Any) -> tuple[tf.Tensor, tf.Tensor]:
        image, label = self._parse_eval_data(decoded_tensors)
        if self._max_shift:
            image = self._shift(image)
        if self._flip:
            image = tf.image.stateless_random_flip_left_right(image, self.next_seed())
        return image, label

    def _parse_eval_data(self, decoded_tensors: Any) -> tuple[tf.Tensor, tf.Tensor]:
        image = self._prepare(_checks.feature(decoded_tensors, self._image_key, "image_key"))
        return image, _checks.feature(decoded_tensors, self._label_key, "label_key")

    @class_or_instance_method
    def inference_fn(self, inputs: Any) -> tf.Tensor:  # type: ignore[override]
        """Prepares one image, or a dict that holds one, as for evaluation."""
        if isinstance(inputs, Mapping):
            inputs = _checks.feature(inputs, self._image_key, "image_key")
        return self._prepare(inputs)

    def _prepare(self, image: Any) -> tf.Tensor:
        image = tf.convert_to_tensor(image)
        if image.dtype == tf.string:
            image = _images.decode(image, self._channels)
        if image.dtype not in (tf.uint8, tf.uint16) and not image.dtype.is_floating:
            raise TypeError(
                f"The image is {image.dtype.name}, whose range of pixel values is unknown. "
                "Cast it to uint8, uint16 or a float type."
            )
        if image.shape.rank == 2:
            image = image[..., tf.newaxis]
        if image.shape.rank not in (3, None):
            raise ValueError(
                "Expected one image of shape [height, width] or [height, width, channels], "
                f"but got {image.shape}."
            )
        if image.shape.rank is None:
            image = tf.ensure_shape(image, [None, None, None])
        image = tf.image.convert_image_dtype(image, tf.float32)
        return image if self._size is None else tf.image.resize(image, self._size, antialias=True)

    def _shift(self, image: tf.Tensor) -> tf.Tensor:
        margin = self._max_shift
        corner = tf.random.stateless_uniform([2], self.next_seed(), 0, 2 * margin + 1, tf.int32)
        padded = tf.pad(image, [[margin, margin], [margin, margin], [0, 0]])
        shifted = tf.slice(padded, tf.pad(corner, [[0, 1]]), tf.shape(image))
        shifted.set_shape(image.shape)
        return shifted
