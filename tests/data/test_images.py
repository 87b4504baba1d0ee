"""Image bytes of each format give what Pillow reads from them."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from tf_accum.data import ImageClassificationParser, read_dataset

Y, X = np.mgrid[:16, :19]
RGBA = Image.fromarray(np.uint8(np.dstack([X * 13, Y * 16, 255 - X * 7 - Y * 5, Y * 9 + X * 3])))
RGB = RGBA.convert("RGB")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def patched(data, at, layout, *values):
    data = bytearray(data)
    struct.pack_into(layout, data, at, *values)
    return bytes(data)


def decoded(data, channels):
    return ImageClassificationParser(channels=channels).inference_fn(data).numpy()


def assert_like(found, picture, channels, levels=1):
    expected = np.atleast_3d(picture.convert("RGBA").convert(MODES[channels]))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found * 255, expected, atol=levels + 1e-3)


def samples():
    modes = {
        "PNG": "1 L LA P RGB RGBA",
        "JPEG": "L RGB CMYK",
        "GIF": "1 L P",
        "BMP": "L P RGB",
        "WEBP": "RGB RGBA",
    }
    files = {
        f"{kind} {mode}": saved((RGBA if "A" in mode else RGB).convert(mode), kind)
        for kind, names in modes.items()
        for mode in names.split()
    }
    for kind in ("GIF", "PNG", "WEBP"):
        files[f"{kind} animated"] = saved(RGB, kind, save_all=True, append_images=[RGB.rotate(90)])
    gamma = PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", struct.pack(">I", 45455))
    return files | {
        "PNG with gamma": saved(RGB, "PNG", pnginfo=gamma),
        "PNG of 4 bits": saved(RGB.quantize(9), "PNG"),
        "PNG of 4 bits with alpha": saved(RGBA.quantize(9), "PNG"),
        "PNG palette with alpha": saved(RGBA.quantize(40), "PNG"),
        "PNG of 1 bit, transparent": saved(RGB.convert("1"), "PNG", transparency=0),
        "PNG with a transparent colour": saved(RGB, "PNG", transparency=(0, 0, 255)),
        "JPEG progressive": saved(RGB, "JPEG", progressive=True),
        "BMP with a short palette": saved(RGB.quantize(9), "BMP"),
        "GIF with its own palette": saved(RGB, "GIF", include_color_table=True),
    }


SAMPLES = samples()


@pytest.mark.parametrize("channels", MODES)
@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_converts_to_each_number_of_channels(name, channels):
    if name.startswith("WEBP") and not hasattr(tf.raw_ops, "DecodeWebP"):
        pytest.skip("this TensorFlow reads no WebP")
    picture = Image.open(io.BytesIO(SAMPLES[name]))
    assert_like(decoded(SAMPLES[name], channels), picture, channels, 3 if "JPEG" in name else 1)


@pytest.mark.parametrize("channels", MODES)
def test_16_bits_keep_their_levels(channels):
    levels = np.uint16(Y * 19 + X + 30000)[..., None]
    grey = decoded(tf.io.encode_png(levels), channels)
    expected = np.dstack([levels] * 3 + [np.full_like(levels, 65535)])[..., :channels]
    np.testing.assert_allclose(grey * 65535, expected, atol=0.01)
    colour = np.dstack([levels, levels // 2, levels * 2, levels + 7])
    expected = colour[..., :3] @ [[0.299], [0.587], [0.114]] if channels == 1 else colour
    found = decoded(tf.io.encode_png(colour), channels) * 65535
    np.testing.assert_allclose(found, expected[..., :channels], atol=3 if channels == 1 else 0.01)


def test_transparent_pixels_of_a_gif_are_black_and_have_no_alpha():
    picture = RGB.quantize(9)
    picture.putpalette([0, 0, 0, *picture.getpalette()[3:]])  # An opaque black.
    data = saved(picture, "GIF", transparency=3)
    expected = np.array(Image.open(io.BytesIO(data)).convert("RGBA")) / 255
    expected[np.array(picture) == 3] = 0
    np.testing.assert_allclose(decoded(data, 4), expected, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="GIF whose first frame has a palette"):
        decoded(saved(picture, "GIF", transparency=3, include_color_table=True), 4)


def test_the_fourth_byte_of_a_bmp_is_alpha_unless_it_is_always_zero():
    assert_like(decoded(saved(RGBA, "BMP"), 4), RGBA, 4)
    unused = RGBA.copy()
    unused.putalpha(0)
    assert_like(decoded(saved(unused, "BMP"), 4), RGB, 4)


def bmp_with_masks(*masks):
    data = saved(RGBA, "BMP")
    data = data[:54] + struct.pack("<3I", *masks) + data[54:]
    return patched(patched(data, 10, "<I", 66), 30, "<I", 3)


def test_a_bmp_that_states_the_usual_order():
    assert_like(decoded(bmp_with_masks(0xFF0000, 0xFF00, 0xFF), 3), RGB, 3)


@pytest.mark.parametrize(
    "data",
    [
        saved(RGB.convert("1"), "BMP"),
        patched(SAMPLES["BMP P"], 28, "<H", 4),
        patched(SAMPLES["BMP P"], 30, "<I", 1),
        patched(SAMPLES["BMP RGB"], 14, "<I", 12),
        bmp_with_masks(0xFF, 0xFF00, 0xFF0000),
    ],
    ids=["1 bit", "4 bits", "run lengths", "OS/2", "another order"],
)
def test_other_bmps_are_refused_by_name(data):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Cannot read this BMP.*palette"):
        decoded(data, 3)


@pytest.mark.parametrize("name", ["PNG RGB", "JPEG RGB", "GIF P", "BMP P"])
@pytest.mark.parametrize("size", [0, 2, 20, 60])
def test_a_cut_file_is_refused(name, size):
    for channels in MODES:
        with pytest.raises(tf.errors.InvalidArgumentError):
            decoded(SAMPLES[name][:size], channels)


def test_exif_orientation_is_not_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned by a quarter.
    turned = decoded(saved(RGB, "JPEG", exif=exif), 3)
    np.testing.assert_array_equal(turned, decoded(SAMPLES["JPEG RGB"], 3))


def test_mixed_formats_share_a_batch_and_resume(tmp_path):
    files = [SAMPLES[name] for name in ("PNG 1", "JPEG CMYK", "GIF P", "BMP P")]
    examples = tf.data.Dataset.from_tensor_slices({"image": files, "label": range(4)})
    parser = ImageClassificationParser(channels=4)
    dataset = read_dataset(examples, parser=parser, is_training=False, batch_size=2)
    assert dataset.element_spec[0].shape.as_list() == [None, None, None, 4]
    iterator, resumed = iter(dataset), iter(dataset)
    first, _ = next(iterator)
    tf.train.Checkpoint(it=resumed).read(tf.train.Checkpoint(it=iterator).write(tmp_path / "c"))
    found = [*first, *next(resumed)[0]]
    np.testing.assert_array_equal(found, [decoded(data, 4) for data in files])


def test_decoding_is_saved_with_a_model(tmp_path):
    module = tf.Module()
    prepare = ImageClassificationParser().inference_fn
    module.prepare = tf.function(lambda data: prepare(data), [tf.TensorSpec([], tf.string)])
    tf.saved_model.save(module, tmp_path)
    found = tf.saved_model.load(tmp_path).prepare(SAMPLES["BMP P"])
    np.testing.assert_array_equal(found, decoded(SAMPLES["BMP P"], 3))
