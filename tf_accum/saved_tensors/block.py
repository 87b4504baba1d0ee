"""Runs one block so that the tapes around it keep only packed activations."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from tf_accum.compiler.emit.ordering import wait
from tf_accum.compiler.trace import recording as steps
from tf_accum.frameworks.keras3 import models
from tf_accum.internals import tapes
from tf_accum.internals.tapes import tensor_id
from tf_accum.saved_tensors.backward import Backward
from tf_accum.saved_tensors.packed import Packed, Pair, Saved, deferred
from tf_accum.saved_tensors.recording import BlockRecording, EagerRecording, GraphRecording


def running_pair() -> Pair | None:
    """Returns the hooks of the block whose ops are being recorded, if any."""
    outer = _running_recording()
    return outer.pair if outer else None


def _running_recording() -> BlockRecording | None:
    owners = (getattr(observer, "__self__", None) for observer in tapes.op_observers())
    return next((owner for owner in owners if isinstance(owner, BlockRecording)), None)


def run_block(pair: Pair, name: str, block: Callable[[], Any], arguments: Any) -> Any:
    """Returns `block()`, with the activations that its gradient needs kept through `pair`.

    Args:
        pair: The hooks.
        name: What to call the block in errors.
        block: The forward pass.
        arguments: A nest with the data that `block` works on.
    """
    if outer := _running_recording():
        raise RuntimeError(
            f"Saved-tensor hooks cannot be nested, but {name} has hooks and was called inside "
            f"{outer.name}, which has too. Keep the hooks on one of them."
        )
    step = steps.running()
    if models.in_shape_inference() or (step and not step.is_of_step) or not tapes.any_tape_active():
        return block()
    kind = EagerRecording if tf.executing_eagerly() else GraphRecording
    recording: BlockRecording = kind(pair, name, _tensors_in(arguments))
    with recording.observe():
        result = block()
    if recording.paused:
        raise NotImplementedError(
            f"{name} has saved-tensor hooks and pauses the tape with stop_recording(), which they "
            "do not support. Use tf.stop_gradient."
        )
    results = _tensors_in(result)
    # A cross-entropy goes round a softmax or sigmoid to its logits, so those leave the block too.
    results += [models.logits_of(tensor) for tensor in results]
    distinct = {tensor_id(t): t for t in results if recording.is_differentiable(t)}
    outputs = list(distinct.values())
    if not outputs or not recording.sources:
        return result

    detached = recording.detach()
    pair = deferred(pair, step.markers) if step else pair
    aliases = _Gradient(pair, name, recording, outputs).attach(recording.sources, outputs)
    for reference in detached:
        if (tensor := reference()) is not None:
            _refuse_gradient([tensor], recording.sources, _escape_error(name))
    replacements = dict(zip(distinct, aliases, strict=True))
    for output, alias in zip(outputs, aliases, strict=True):
        models.copy_notes(output, alias, lambda logits: _substitute(logits, replacements))
    return _substitute(result, replacements)


class _Gradient:
    """Stands for a whole block on the tapes."""

    def __init__(
        self, pair: Pair, name: str, recording: BlockRecording, outputs: Sequence[tf.Tensor]
    ) -> None:
        self._name = name
        self._backward, needed, exact = Backward.trace(recording, outputs)
        if any(map(recording.holds_activations, needed)):
            warnings.warn(
                f"The saved-tensor hooks on {name} do not reach the activations inside its "
                "tf.while_loop or tf.cond, which are kept as they are. The gradients are not "
                "affected. A recurrent layer has no such loop with unroll=True.",
                stacklevel=1,
            )
        with tapes.stop_recording():
            self._needed = [
                Saved(pair, tensor, recording.origin(tensor))
                if recording.is_activation(tensor) and not (pair.lossy and must_be_exact)
                else tensor
                for tensor, must_be_exact in zip(needed, exact, strict=True)
            ]
            # For the zeros that stand in for the gradient of an output which the loss ignores.
            self._shapes = [tf.shape(output) for output in outputs] if len(outputs) > 1 else []
        self._saved = [item for item in self._needed if isinstance(item, Saved)]
        self._packed = list(dict.fromkeys(saved.packed for saved in self._saved))
        self._origins = [recording.origin(output) for output in outputs]
        self._reached: set[int] = set()
        self._anchor: list[tf.Tensor] = []

    def attach(self, sources: list[tf.Tensor], outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns copies of `outputs` whose gradient reaches `sources` through this object."""
        with tapes.stop_recording():
            shapes = [t for t in self._needed if isinstance(t, tf.Tensor) and t.dtype.is_integer]
            shapes += [saved.shape for saved in self._saved]
            held, tensors = wait(outputs, [*self._packed_tensors(), *shapes, *self._shapes])
            for packed, group in zip(self._packed, self._regroup(tensors), strict=True):
                packed.tensors = group
            joint = [tf.identity(tensor) for tensor in held]
            aliases = [tf.identity(tensor) for tensor in joint]
            anchor = tf.identity_n([*held, tf.constant(0.0)])[-1]
        # Lets a second tape see that the gradients depend on the sources, without holding those.
        _refuse_gradient([anchor], sources, _second_order_error(self._name))
        self._anchor = [anchor]
        tapes.record_on_tapes("SavedTensorsBlock", joint, sources, self._differentiate)
        for index, alias in enumerate(aliases):
            # A tape passes zeros for an unused output. Only a record of its own tells them apart.
            tapes.record_on_tapes(
                "SavedTensorsOutput", [alias], [joint[index]], self._note_reached(index)
            )
            if not tf.executing_eagerly():
                tapes.set_graph_gradient(alias.op, self._warn_of_bypass)
            Packed.share(self._origins[index], alias)
        return aliases

    def _packed_tensors(self) -> list[tf.Tensor]:
        return [tensor for packed in self._packed for tensor in packed.tensors]

    def _regroup(self, tensors: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
        remaining = iter(tensors)
        return [[next(remaining) for _ in packed.tensors] for packed in self._packed]

    def _note_reached(self, index: int) -> Callable[[Any], list[Any]]:
        def note(gradient: Any) -> list[Any]:
            self._reached.add(index)
            return [gradient]

        return note

    def _warn_of_bypass(self, _: tf.Operation, gradient: Any) -> Any:
        warnings.warn(
            f"The saved-tensor hooks on {self._name} save no memory here, because the gradient is "
            "taken from outside the tf.function, tf.cond or tf.while_loop that calls it. The "
            "gradients are the plain ones. Open the GradientTape inside, or wrap the outer block.",
            stacklevel=1,
        )
        return gradient

    def _differentiate(self, *incoming: Any) -> list[Any]:
        reached, self._reached = self._reached, set()
        seeds = [
            tf.convert_to_tensor(seed) if i in reached else tf.zeros(self._shapes[i], seed.dtype)
            for i, seed in enumerate(incoming)
        ]
        with tapes.stop_recording():
            tensors, held_seeds = wait(self._packed_tensors(), seeds)
            with tf.control_dependencies(held_seeds):
                values = {
                    packed: packed.unpack(group)
                    for packed, group in zip(self._packed, self._regroup(tensors), strict=True)
                }
            needed = [
                item.view(values[item.packed]) if isinstance(item, Saved) else item
                for item in self._needed
            ]
            gradients = self._backward(held_seeds, needed, reached)
            parts = _tensors_in(gradients)
            # The next block starts only when this one's weight gradients have freed their inputs.
            held, _ = wait(parts, [])
            held = tf.identity_n([*held, *self._anchor])[:-1]
        error = _second_order_error(self._name)
        _refuse_gradient(held, [*self._anchor, *seeds], error)
        if held and not tf.executing_eagerly():
            tapes.set_graph_gradient(held[0].op, _raising(error))
        return _substitute(gradients, dict(zip(map(tensor_id, parts), held, strict=True)))


def _tensors_in(nest: Any) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(nest, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def _substitute(nest: Any, replacements: dict[int, tf.Tensor]) -> Any:
    def replace(leaf: Any) -> Any:
        return replacements.get(tensor_id(leaf), leaf) if isinstance(leaf, tf.Tensor) else leaf

    return tf.nest.map_structure(replace, nest, expand_composites=True)


def _raising(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse


def _refuse_gradient(outputs: list[tf.Tensor], inputs: list[tf.Tensor], message: str) -> None:
    """Makes a gradient from `outputs` to `inputs` an error, where it would be left out unseen."""
    tapes.record_on_tapes("SavedTensorsRefusal", outputs, inputs, _raising(message))


def _second_order_error(name: str) -> str:
    return (
        "Saved-tensor hooks do not support second-order gradients, nor a ForwardAccumulator "
        f"together with a tape, and {name} has hooks. Call it without them there."
    )


def _escape_error(name: str) -> str:
    return (
        f"A tensor left {name}, which has saved-tensor hooks, other than as a result, and cannot "
        "be differentiated eagerly. Return it. If it comes from a Keras layer's add_loss, put the "
        "hooks on that layer or on a layer that contains it."
    )
