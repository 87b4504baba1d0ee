"""Small KerasHub tasks, and raw data for them."""

import string

import keras
import numpy as np
from keras_hub import layers, models, tokenizers

WIDTH = 16
_WORDS = list(string.ascii_lowercase)
_SIZES = dict(num_layers=1, num_heads=2, hidden_dim=8, intermediate_dim=16)


def texts(rows=12, seed=0):
    """Of one to seven words, which are single letters."""
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(_WORDS, random.integers(1, 8))) for _ in range(rows)]


def language_model(dropout=0.0):
    """It has a token for each word."""
    keras.utils.set_random_seed(0)
    tokens = ["<|endoftext|>", "Ġ", *_WORDS, *(f"Ġ{word}" for word in _WORDS)]
    tokenizer = tokenizers.GPT2Tokenizer(
        {token: i for i, token in enumerate(tokens)}, [f"Ġ {word}" for word in _WORDS]
    )
    backbone = models.GPT2Backbone(
        len(tokens), **_SIZES, dropout=dropout, max_sequence_length=WIDTH
    )
    return models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, WIDTH))


def _bert(dropout):
    keras.utils.set_random_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    backbone = models.BertBackbone(
        len(tokens), **_SIZES, dropout=dropout, max_sequence_length=WIDTH
    )
    return backbone, tokenizers.BertTokenizer(tokens)


def masked_language_model():
    backbone, tokenizer = _bert(0.0)
    preprocessor = models.BertMaskedLMPreprocessor(tokenizer, WIDTH, "round_robin", 0.5, 3)
    return models.BertMaskedLM(backbone, preprocessor)


def text_classifier(dropout=0.0):
    backbone, tokenizer = _bert(dropout)
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, WIDTH)
    return models.BertTextClassifier(backbone, 3, preprocessor, dropout=dropout)


def vit(dropout=0.0, side=8, patch=4):
    keras.utils.set_random_seed(0)
    backbone = models.ViTBackbone((side, side, 3), patch, 1, 2, 8, 16, dropout_rate=dropout)
    converter = layers.ViTImageConverter(image_size=(side, side), scale=1 / 255)
    return models.ViTImageClassifier(backbone, 3, models.ViTImageClassifierPreprocessor(converter))


def large_vit(dropout=0.0):
    """A batch takes far more than the 16 MiB that a convolution's gradient needs without oneDNN."""
    return vit(dropout, side=48, patch=2)


def resnet(dropout=0.0):
    keras.utils.set_random_seed(0)
    backbone = models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=(8, 8, 3)
    )
    converter = layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    return models.ResNetImageClassifier(backbone, 3, preprocessor, dropout=dropout)


def data_for(make, rows=12):
    """As `fit` takes it, before the preprocessor."""
    if make is language_model:
        return (texts(rows),)
    images = np.random.default_rng(0).uniform(0, 255, [rows, 10, 10, 3]).astype("float32")
    return texts(rows) if make is text_classifier else images, np.arange(rows, dtype="int32") % 3
