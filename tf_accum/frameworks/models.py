"""The models, layers and losses of either Keras."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from tf_accum.frameworks.keras3 import models
from tf_accum.frameworks.kinds import for_either
from tf_accum.overrides import overriding

layers_of = for_either(models.layers_of)
weights_of = for_either(models.weights_of)
state_of = for_either(models.state_of)
added_losses = for_either(models.added_losses)
holder_of_added_losses = for_either(models.holder_of_added_losses)
is_bookkeeping = for_either(models.is_bookkeeping)
as_called = for_either(models.as_called)
splittable = for_either(models.splittable)
forward = for_either(models.forward)
loss_of = for_either(models.loss_of)
train_on = for_either(models.train_on)
is_compiled = for_either(models.is_compiled)
stock_model = for_either(models.stock_model)
compiled_loss = for_either(models.compiled_loss)
way_to_compiled_loss = for_either(models.way_to_compiled_loss)
swap_losses = for_either(models.swap_losses)
replicas_within = for_either(models.replicas_within)

# Both keep masks and logits on tensors under the same names, and broadcast weights alike.
mask_of, logits_of = models.mask_of, models.logits_of
notes_of, set_notes = models.notes_of, models.set_notes
apply_mask, to_same_rank = models.apply_mask, models.to_same_rank

# These find nothing in Keras 2.
in_shape_inference, in_stateless_scope = models.in_shape_inference, models.in_stateless_scope


def is_all_built(model: Any) -> bool:
    """A model may call itself built while some of its layers are not."""
    return all(layer.built for layer in layers_of(model))


def has_own(model: Any, method: str) -> bool:
    """Whether the model has a method of that name in place of Keras's."""
    found, stock = inspect.unwrap(getattr(model, method)), getattr(stock_model(model), method)
    return getattr(found, "__func__", found) is not inspect.unwrap(stock)


def own_method(model: Any, step: str) -> str | None:
    """The first that the model has in place of those in Keras's step of that name."""
    methods = [step] if step == "predict_step" else [step, "compute_loss", "compute_metrics"]
    return next((each for each in methods if has_own(model, each)), None)


@contextlib.contextmanager
def calling_losses_through(compiled: Any, wrap: Callable[[Any, str], Any]) -> Iterator[None]:
    """Has a compiled loss call `wrap(loss, name)` in place of each output's loss.

    Several losses go by the names of their outputs.
    """
    build = compiled.build
    with contextlib.ExitStack() as stack:

        def build_and_swap(*args: Any) -> None:
            build(*args)
            stack.enter_context(swap_losses(compiled, wrap))

        if compiled.built:
            stack.enter_context(swap_losses(compiled, wrap))
        stack.enter_context(overriding(compiled, build=build_and_swap))
        yield
