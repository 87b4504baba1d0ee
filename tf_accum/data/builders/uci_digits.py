"""The UCI handwritten digits, from the copy that scikit-learn ships."""

from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tf_accum.data.builders._local import LocalImageBuilder

_DESCRIPTION = (
    "1,797 images of handwritten digits, 8 by 8 pixels, from 'Optical Recognition of Handwritten "
    "Digits' by E. Alpaydin (UCI Machine Learning Repository)."
)


class UciDigits(LocalImageBuilder):
    """The TFDS set `uci_digits`: `image` is uint8 `[8, 8, 1]`, and `label` is 0 to 9.

    Every fifth image of each digit is in `test`, and the others are in `train`. The original 17
    grey levels are spread over 0 to 255.

    Example:
        >>> builder = UciDigits(data_dir="data")
        >>> batches = tf_accum.read_dataset(builder, split="test", batch_size=8, is_training=False)
    """

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        return self._image_info((8, 8, 1), 10, _DESCRIPTION)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        try:
            from sklearn.datasets import load_digits
        except ImportError as error:
            raise ImportError(
                "The UCI digits come with scikit-learn: pip install 'tf-accum[demo]'"
            ) from error

        digits = load_digits()
        images = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., np.newaxis]
        labels = digits.target
        held_out = np.zeros(len(labels), bool)
        for digit in range(10):
            held_out[np.flatnonzero(labels == digit)[4::5]] = True
        return {
            "train": self._generate_examples(images[~held_out], labels[~held_out]),
            "test": self._generate_examples(images[held_out], labels[held_out]),
        }
