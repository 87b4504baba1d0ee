"""Fine-tunes distilgpt2 with LoRA on rows of 1,024 tokens, of which not even one fits the limit.

It needs keras-hub, safetensors and huggingface_hub, and downloads the model from Hugging Face. With
--small it uses a tiny GPT-2 with random weights, and checks the result against plain Keras.
"""

import argparse
import string
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import tf_accum

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true")
is_small = parser.parse_args().small

# Pages of the language reference that comes with Python.
names = "execmodel", "types", "compound", "assignment"
pages = [topics[name].encode("ascii", "ignore").decode() for name in names]


def make_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    if is_small:
        # Byte-pair tokenizers write a space as "Ġ", and a new line as "Ċ".
        tokens = ["<|endoftext|>", "Ġ", "Ċ", "Ġt", *string.printable.strip()]
        vocabulary = {token: i for i, token in enumerate(tokens)}
        tokenizer = keras_hub.tokenizers.GPT2Tokenizer(vocabulary, ["Ġ t"])
        backbone = keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 32, 64)
        preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer)
        model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
    else:
        model = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
    model.preprocessor.sequence_length = 1024
    model.backbone.enable_lora(rank=4)
    model.compile(keras.optimizers.Adam(2e-3), sampler="greedy")
    return model


model = tf_accum.accumulate(make_model(), memory_limit="16MiB" if is_small else "384MiB")
losses = model.fit(pages, batch_size=2, epochs=3, shuffle=False, verbose=0).history["loss"]
print(tf_accum.explain(model))
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
assert losses[-1] < losses[0]
assert "Tiled" in tf_accum.explain(model)

if is_small:
    plain = make_model()
    plain.fit(pages, batch_size=2, epochs=3, shuffle=False, verbose=0)
    pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
    difference = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
    print(f"Largest difference from plain Keras in a weight: {difference:.1e}")
    assert difference < 1e-4
else:
    print(model.generate("A class definition", max_length=32))
