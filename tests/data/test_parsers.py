import numpy as np
import pytest
import tensorflow as tf

from tf_accum.data import (
    Decoder,
    ExampleDecoder,
    ImageClassificationParser,
    Parser,
    TokenSequenceParser,
    read_dataset,
)


class Offset(Parser):
    def _parse_train_data(self, decoded_tensors):
        return decoded_tensors + 10, self.next_seed()

    def _parse_eval_data(self, decoded_tensors):
        return decoded_tensors + 20


def lists(tensors):
    return [tensor.numpy().tolist() for tensor in tensors]


def test_abstract_methods_are_enforced():
    class Half(Parser):
        def _parse_train_data(self, decoded_tensors):
            return decoded_tensors

    with pytest.raises(TypeError, match="_parse_eval_data"):
        Half()
    with pytest.raises(TypeError, match="decode"):
        Decoder()


def test_parse_fn_works_in_a_plain_map():
    numbers = tf.data.Dataset.range(2)
    assert lists(numbers.map(Offset().parse_fn(False))) == [20, 21]
    values, seeds = map(lists, zip(*numbers.map(Offset().parse_fn(True)), strict=True))
    assert values == [10, 11] and seeds[0] != seeds[1]


def test_inference_fn_is_optional():
    with pytest.raises(NotImplementedError, match="Offset"):
        Offset.inference_fn(1)


def test_example_decoder_gives_dense_sequences():
    example = tf.train.Example()
    example.features.feature["tokens"].int64_list.value.extend([3, 4])
    decoder = ExampleDecoder({name: tf.io.VarLenFeature(tf.int64) for name in ("tokens", "absent")})
    decoded = decoder.decode(example.SerializeToString())
    assert lists([decoded["tokens"], decoded["absent"]]) == [[3, 4], []]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ExampleDecoder({}), ValueError, "`features`"),
        (lambda: ExampleDecoder({"id": tf.int64}), TypeError, "Feature 'id'"),
        (lambda: ImageClassificationParser(size=32), ValueError, "`size`"),
        (lambda: ImageClassificationParser(size=(0, 3)), ValueError, "`size`"),
        (lambda: ImageClassificationParser(channels=2), ValueError, "`channels`"),
        (lambda: ImageClassificationParser(max_shift=0.1), TypeError, "`max_shift`"),
        (lambda: ImageClassificationParser.inference_fn([[1]]), TypeError, "int32"),
        (lambda: ImageClassificationParser.inference_fn([0.5]), ValueError, r"got \(1,\)"),
        (lambda: ImageClassificationParser.inference_fn({"img": 1}), ValueError, "'image'.*'img'"),
        (lambda: ImageClassificationParser().parse_fn(True)((1, 2)), TypeError, "got a tuple"),
        (lambda: TokenSequenceParser(length=0), ValueError, "`length`"),
        (lambda: TokenSequenceParser.inference_fn([0.5]), ValueError, "float32"),
        (lambda: TokenSequenceParser.inference_fn([[1]]), ValueError, r"\(1, 1\)"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


class TestImages:
    IMAGE = np.array([[0, 51], [102, 255]], np.uint8)

    def test_pixels_are_scaled_whatever_the_form(self):
        parser = ImageClassificationParser(channels=1, max_shift=1, flip=True)
        image = self.IMAGE[..., None]
        for form in (self.IMAGE, image, tf.io.encode_png(image), image / 255):
            parsed, label = parser.parse_fn(False)({"image": form, "label": 3})
            assert (parsed.dtype, label) == (tf.float32, 3)
            np.testing.assert_allclose(parsed, image / 255, rtol=1e-6)

    def test_inference_uses_the_settings_of_an_instance(self):
        parser = ImageClassificationParser(image_key="photo", size=(4, 6))
        expected, _ = parser.parse_fn(False)({"photo": self.IMAGE, "label": 0})
        assert expected.shape == (4, 6, 1)
        np.testing.assert_array_equal(parser.inference_fn({"photo": self.IMAGE}), expected)
        assert ImageClassificationParser.inference_fn(self.IMAGE).shape == (2, 2, 1)

    def test_training_reaches_every_shift_and_flip(self):
        image = np.zeros([5, 6, 1], np.float32)
        image[2, 2:4, 0] = [1, 2]
        dataset = read_dataset(
            tf.data.Dataset.from_tensors({"image": image, "label": 0}).repeat(400),
            parser=ImageClassificationParser(max_shift=1, flip=True),
            is_training=True,
            batch_size=400,
        )
        assert dataset.element_spec[0].shape[1:] == image.shape
        ((images, _),) = dataset
        expected = {
            np.roll(image, (down, right), (0, 1))[:, ::step].tobytes()
            for down in (-1, 0, 1)
            for right in (-1, 0, 1)
            for step in (1, -1)
        }
        assert {image.tobytes() for image in images.numpy()} == expected


class TestTokens:
    @staticmethod
    def batch(parser, **kwargs):
        rows = tf.ragged.constant([[5, 9, 7, 8], [3, 4], [2], []])
        examples = tf.data.Dataset.range(4).map(lambda i: {"tokens": rows[i], "label": i})
        (batch,) = read_dataset(examples, parser=parser, is_training=False, batch_size=4, **kwargs)
        return lists(batch)

    def test_fixed_length(self):
        assert self.batch(TokenSequenceParser(length=2, pad_id=9)) == [
            [[5, 9], [3, 9], [9, 9], [9, 9]],
            [[9, 7], [4, 9], [9, 9], [9, 9]],
            [[1, 1], [1, 0], [0, 0], [0, 0]],
        ]

    @pytest.mark.parametrize("pad_id", [0, 9])
    def test_padding_by_the_reader_matches_padding_by_the_parser(self, pad_id):
        by_reader = self.batch(TokenSequenceParser(pad_id=pad_id), pad=True)
        assert by_reader == self.batch(TokenSequenceParser(pad_id=pad_id, length=3))

    def test_classification(self):
        assert self.batch(TokenSequenceParser(label_key="label", pad_id=1), pad=True) == [
            [[5, 9, 7, 8], [3, 4, 1, 1], [2, 1, 1, 1], [1, 1, 1, 1]],
            [0, 1, 2, 3],
        ]

    def test_inference_keeps_the_last_token(self):
        sparse = tf.sparse.from_dense([5, 6])
        assert lists([TokenSequenceParser(length=3).inference_fn({"tokens": sparse})]) == [
            [5, 6, 0]
        ]
        assert lists([TokenSequenceParser.inference_fn([5, 6])]) == [[5, 6]]
