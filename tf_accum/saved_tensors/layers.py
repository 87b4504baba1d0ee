"""Saved-tensor hooks on Keras layers and models."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import keras

from tf_accum.frameworks.keras3 import models
from tf_accum.internals import tapes
from tf_accum.saved_tensors.block import run_block, running_pair
from tf_accum.saved_tensors.packed import Pair


def _run_layer(
    pair: Pair, layer: keras.Layer, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs `forward` as a block whose results include the losses that the layer adds."""

    def block() -> Any:
        result = forward(*args, **kwargs)
        return result, [list(models.added_losses(inner)) for inner in layers]

    layers = models.layers_of(layer)
    result, losses = run_block(pair, f"layer '{layer.name}'", block, (args, kwargs))
    for inner, own in zip(layers, losses, strict=True):
        models.added_losses(inner)[:] = own
    return result


class HookedLayer(keras.Layer):
    """Calls another layer under hooks, and shares its weights."""

    def __init__(self, pair: Pair, layer: keras.Layer) -> None:
        # Casts and masks are the inner layer's business.
        super().__init__(name=f"{layer.name}_hooked", dtype="float32", autocast=False)
        self.supports_masking = True
        self.layer = layer
        self._run = functools.partial(_run_layer, pair, layer, layer)
        self.built = True

    def call(self, *args: Any, training: Any = None, **kwargs: Any) -> Any:
        # Named, because older Keras drops it for a layer that does not name it.
        if training is not None:
            kwargs["training"] = training
        return self._run(args, kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def get_config(self) -> NoReturn:
        raise NotImplementedError(
            f"Layer '{self.name}' holds saved-tensor hooks, which cannot be saved. Build the model "
            "from plain layers and call hooks.apply_to(model), which keeps its saved format."
        )


class _HookedCall:
    """Takes the place of `call` on one layer instance."""

    def __init__(self, pair: Pair, layer: keras.Layer) -> None:
        self._pair = pair
        self._layer = layer
        self._call = layer.call
        self._replaced = vars(layer).get("call")
        functools.update_wrapper(self, layer.call, updated=())
        tapes.hide_from_autograph(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_pair() is self._pair:
            # A shared layer, called from another of the model's layers, is part of that block.
            return self._call(*args, **kwargs)
        return _run_layer(self._pair, self._layer, self._call, args, kwargs)

    def install(self) -> None:
        # Not by setattr: what Keras tracks, it saves.
        vars(self._layer)["call"] = self

    def uninstall(self) -> None:
        if vars(self._layer).get("call") is self:
            del vars(self._layer)["call"]
            if self._replaced is not None:
                vars(self._layer)["call"] = self._replaced


class ModelHooks:
    """The hooks on one model's layers."""

    def __init__(self, pair: Pair, model: keras.Model, layers: Iterable[keras.Layer] | None):
        if not isinstance(model, keras.Model):
            raise TypeError(f"apply_to needs a keras.Model, but got {type(model).__name__}.")
        chosen = list(_default_layers(model) if layers is None else layers)
        _check(model, chosen)
        own = Pair(*pair)  # Its identity tells this model's blocks from any others.
        self._model = model
        self._calls = [_HookedCall(own, layer) for layer in dict.fromkeys(chosen)]
        for call in self._calls:
            call.install()
        models.retrace(model)

    def remove(self) -> None:
        """Takes the hooks off the model. A second call does nothing."""
        for call in self._calls:
            call.uninstall()
        models.retrace(self._model)


def _default_layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model) and layer.layers:
            yield from _default_layers(layer)
        elif not isinstance(layer, keras.layers.InputLayer):
            yield layer


def _check(model: keras.Model, chosen: list[keras.Layer]) -> None:
    if not chosen:
        raise ValueError(
            f"There are no layers to hook in model '{model.name}'. If it makes its layers when it "
            "is built, build it first."
        )
    within = models.layers_of(model)
    for layer in chosen:
        if not any(layer is inner for inner in within):
            raise ValueError(f"{layer!r} is not a layer of model '{model.name}'. Nothing changed.")
        for inner in models.layers_of(layer):
            if isinstance(inner, HookedLayer) or isinstance(inner.call, _HookedCall):
                raise ValueError(
                    f"Layer '{inner.name}' already has saved-tensor hooks, and they cannot be "
                    "nested. Remove those first. Nothing changed."
                )
