"""Fine-tunes a causal language model with LoRA, and skips the padding of its short sentences.

By default the model is a tiny GPT-2 with random weights, so nothing is downloaded. For a real one,
install safetensors, and pass a KerasHub preset: --preset hf://openai-community/gpt2
"""

import argparse
import string

import keras
import keras_hub
import numpy as np

import tf_accum

WIDTH = 64
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset")
preset = parser.parse_known_args()[0].preset

# Each counts up to a number, and few get far.
words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
sentences = [" ".join(words[:count]) for count in np.random.default_rng(0).geometric(0.3, 32)]


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    if preset:
        model = keras_hub.models.CausalLM.from_preset(preset)
        model.preprocessor.sequence_length = WIDTH
    else:
        # Byte-pair tokenizers write a space as "Ġ".
        tokens = ["<|endoftext|>", "Ġ", "Ġt", *string.ascii_lowercase]
        tokenizer = keras_hub.tokenizers.GPT2Tokenizer(
            {t: i for i, t in enumerate(tokens)}, ["Ġ t"]
        )
        backbone = keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 32, 64, dropout=0.0)
        preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, WIDTH)
        model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
    model.backbone.enable_lora(rank=4)
    model.compile(keras.optimizers.Adam(2e-3 if preset else 2e-2), sampler="greedy")
    return model


model = tf_accum.accumulate(make_model(), micro_batch_size=8, trim_padding=True)
losses = model.fit(sentences, batch_size=32, epochs=10, shuffle=False, verbose=0).history["loss"]
print(tf_accum.explain(model))
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
assert losses[-1] < losses[0]
assert "Training is trimmed" in tf_accum.explain(model)

if preset:
    print(model.generate("one two", max_length=12))
else:
    # A preset has dropout, which draws other numbers for trimmed rows.
    plain = make_model()
    for _ in losses:
        plain.train_on_batch(sentences)
    pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
    difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
    print(f"Largest difference from plain Keras in a weight: {difference:.1e}")
    assert difference < 1e-4
