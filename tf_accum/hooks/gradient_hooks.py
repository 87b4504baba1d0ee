"""Hooks on incoming gradients, and callbacks after each micro-batch and update."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_accum import gradients, xla
from tf_accum.frameworks.keras3 import optimizers
from tf_accum.internals import graphs

MICRO_BATCH, UPDATE = "micro-batch", "update"
_WRITES = re.compile("Assign|Resource(?!Gather)")


class HookHandle:
    """Takes a hook off again."""

    def __init__(self, hooks: "Hooks", target: Any, fn: Callable[..., Any]) -> None:
        self._hooks, self._target, self._fn = hooks, target, fn

    def remove(self) -> None:
        """Does nothing the second time."""
        self._hooks.remove(self)


class Hooks:
    """The hooks of one accumulator or optimizer, and the graphs that have them built in.

    Attributes:
        version: Changes whenever the hooks do.
    """

    def __init__(self) -> None:
        self.version = 0
        self._handles: list[HookHandle] = []
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._retraceable = 0

    @property
    def watch_micro_batches(self) -> bool:
        return any(not (isinstance(x._target, str) and x._target == UPDATE) for x in self._handles)

    def places(self, index_of: Callable[[Any], int]) -> set[int]:
        """Those of the variables that have tensor hooks."""
        return {index_of(x._target) for x in self._handles if not isinstance(x._target, str)}

    def add(self, target: Any, fn: Callable[..., Any]) -> HookHandle:
        """`target` is a variable, MICRO_BATCH or UPDATE."""
        if not callable(fn):
            raise TypeError(f"A hook must be callable, but got {fn!r}.")
        self._change()
        self._handles = [*self._handles, HookHandle(self, target, fn)]
        return self._handles[-1]

    def remove(self, handle: HookHandle) -> None:
        if handle in self._handles:
            self._change()
            self._handles = [other for other in self._handles if other is not handle]

    def _change(self) -> None:
        current = graphs.outermost_function_graph()
        others = [g for g in self._graphs if g is not current and graphs.can_run(g)]
        if names := [getattr(graph, "name", "a tf.Graph") for graph in others]:
            raise RuntimeError(
                f"The hooks cannot change, because {names[0]!r} has already been traced with them "
                "as they are. Change them before the first call, or delete that tf.function, with "
                "any reference cycle that holds it, and make a new one. The hooks are unchanged."
            )
        self.version += 1

    @contextlib.contextmanager
    def retraceable(self) -> Iterator[None]:
        """For a caller that traces again by itself whenever `version` has changed."""
        self._retraceable += 1
        try:
            yield
        finally:
            self._retraceable -= 1

    def _note_trace(self) -> None:
        if not self._retraceable and (graph := graphs.outermost_function_graph()) is not None:
            self._graphs.add(graph)

    def transform(
        self,
        grads: list[Any],
        index_of: Callable[[Any], int],
        unscale: Callable[[], Any] | None = None,
    ) -> list[Any]:
        """Passes each gradient through its hooks, multiplied meanwhile by `unscale()`."""
        self._note_trace()
        chains: dict[int, list[HookHandle]] = {}
        for handle in self._handles:
            if not isinstance(handle._target, str):
                chains.setdefault(index_of(handle._target), []).append(handle)
        if not chains:
            return grads
        factor = unscale() if unscale else 1.0
        grads = list(grads)
        for index, chain in chains.items():
            if grads[index] is not None:
                grads[index] = _run_chain(chain, grads[index], factor)
        return grads

    def call(self, event: str, after: Callable[[], list[Any]], when: Any = None) -> None:
        """Calls the hooks of `event`, once `after()` is computed, and if `when()` is true."""
        self._note_trace()
        fns = [h._fn for h in self._handles if isinstance(h._target, str) and h._target == event]
        if not fns:
            return

        def run() -> None:
            if graphs.under_xla():
                for fn in fns:
                    _trace_for_xla(fn)
            elif tf.executing_eagerly():
                _call_all(fns)
            else:
                tf.py_function(lambda: _call_all(fns), [], [])

        with tf.control_dependencies(after()):
            if when is None:
                run()
            else:
                tf.cond(when(), run, lambda: None)


class HasHooks:
    """The methods that register hooks."""

    def _hooks(self) -> Hooks:
        raise NotImplementedError

    def _check_hooked(self, variable: Any) -> None:
        raise NotImplementedError

    def register_hook(self, variable: Any, fn: Callable[[Any], Any]) -> HookHandle:
        """Has `fn` see each gradient of `variable` before it is added.

        `fn` returns a replacement of the same shape and dtype, or None to keep the gradient. It
        is not called for a gradient that is None.

        Example:
            >>> handle = accumulator.register_hook(kernel, lambda grad: 2 * grad)
            >>> handle.remove()
        """
        if not hasattr(optimizers.backend_variable(variable), "shape"):
            raise TypeError(f"A hook is registered on a variable, but got {variable!r}.")
        self._check_hooked(variable)
        return self._hooks().add(variable, fn)

    def register_micro_batch_hook(self, fn: Callable[[], Any]) -> HookHandle:
        """Has `fn()` called after each micro-batch is added, and after any update it causes."""
        return self._hooks().add(MICRO_BATCH, fn)

    def register_update_hook(self, fn: Callable[[], Any]) -> HookHandle:
        """Has `fn()` called after each update; on an accumulator, after each take."""
        return self._hooks().add(UPDATE, fn)


def _call_all(fns: Sequence[Callable[[], Any]]) -> None:
    for fn in fns:
        fn()


def _trace_for_xla(fn: Callable[[], Any]) -> None:
    culprit = f"Hook {xla.name_of(fn)}"
    with xla.checking(culprit) as made:
        graphs.with_autograph(fn)()
    if not any(_WRITES.match(op.type) for op in made):
        raise xla.refusal(culprit, "changes no variable, and would have to run as Python")


def _culprit(handle: HookHandle) -> str:
    return f"Hook {xla.name_of(handle._fn)} on {optimizers.name_of(handle._target)}"


def _run_chain(chain: Sequence[HookHandle], given: Any, factor: Any) -> Any:
    rescaled = tf.is_tensor(factor) or factor != 1
    grad = gradients.scaled(given, factor) if rescaled else given
    for handle in chain:
        with xla.checking(_culprit(handle)):
            result = graphs.with_autograph(handle._fn)(grad)
        # Where `tf.print` and assertions return None eagerly, in a graph they return their op.
        if result is not None and not isinstance(result, tf.Operation):
            grad = _checked(result, grad, handle)
    if not rescaled:
        return grad
    # A hook such as a clip could hide an overflow from the loss scaling that has to see it.
    return gradients.scaled(
        grad, tf.where(gradients.all_finite([given]), tf.cast(1 / factor, tf.float64), float("nan"))
    )


def _checked(result: Any, grad: Any, handle: HookHandle) -> Any:
    variable, culprit = handle._target, _culprit(handle)
    if not isinstance(result, tf.IndexedSlices):
        try:
            result = tf.convert_to_tensor(result)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{culprit} returned {result!r}, which is not a tensor.") from error
    sparse = isinstance(result, tf.IndexedSlices)
    values, shape = gradients.values_of(result), tf.TensorShape(variable.shape)
    expected = tf.TensorShape([None]).concatenate(shape[1:]) if sparse else shape
    complaint = (
        f"{culprit} returned {'rows of ' if sparse else ''}shape {values.shape} and dtype "
        f"{values.dtype.name}, but the gradient has shape {shape} and dtype {grad.dtype.name}. "
        "Nothing was accumulated."
    )
    if values.dtype != grad.dtype or not values.shape.is_compatible_with(expected):
        raise ValueError(complaint)
    if values.shape.is_subtype_of(expected):
        return result
    with tf.name_scope("hook"):
        found, wanted = tf.shape(values)[int(sparse) :], shape.as_list()[int(sparse) :]
        with tf.control_dependencies([tf.debugging.assert_equal(found, wanted, complaint)]):
            return gradients.map_values(tf.identity, result)
