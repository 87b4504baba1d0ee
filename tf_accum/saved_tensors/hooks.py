"""The public face of saved-tensor hooks."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_accum import flags
from tf_accum.internals import tapes
from tf_accum.saved_tensors.block import run_block
from tf_accum.saved_tensors.layers import HookedLayer, ModelHooks
from tf_accum.saved_tensors.packed import Pair


class SavedTensorsHooks:
    """A pack hook and an unpack hook, ready to be put on a function, a layer or a model.

    `saved_tensors_hooks` and the ready pairs return one.

    Example:
        >>> hooks = save_as_bfloat16()
        >>> block = hooks(keras.layers.Dense(8, "relu"))
        >>> handle = hooks.apply_to(keras.Sequential([keras.layers.Dense(8, "relu")]))
    """

    def __init__(
        self,
        pack: Callable[[tf.Tensor], Any],
        unpack: Callable[[Any], tf.Tensor],
        *,
        lossy: bool = False,
    ) -> None:
        for name, hook in (("pack", pack), ("unpack", unpack)):
            if not callable(hook):
                raise TypeError(f"{name} must be callable, but is {type(hook).__name__}.")
        flags.check(lossy=lossy)
        self._pair = Pair(pack, unpack, lossy)

    @property
    def pack(self) -> Callable[[tf.Tensor], Any]:
        """The hook that turns an activation into what is kept."""
        return self._pair.pack

    @property
    def unpack(self) -> Callable[[Any], tf.Tensor]:
        """The hook that turns what was kept back into the activation."""
        return self._pair.unpack

    @tapes.hide_from_autograph
    def __call__(self, block: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a version of `block` that runs under the hooks, and leaves `block` as it is.

        Args:
            block: A function, a Keras layer or a callable `tf.Module`. A layer gives a layer and a
                module gives a module, with the same variables.
        """
        if isinstance(block, keras.Layer):
            return HookedLayer(self._pair, block)
        if not callable(block):
            raise TypeError(
                f"Saved-tensor hooks wrap a layer or a function, not {type(block).__name__}."
            )
        name = f"'{getattr(block, '__name__', type(block).__name__)}'"

        @tapes.hide_from_autograph
        @functools.wraps(block, updated=())
        def hooked(*args: Any, **kwargs: Any) -> Any:
            forward = functools.partial(tapes.follow_autograph(block), *args, **kwargs)
            return run_block(self._pair, name, forward, (args, kwargs))

        # Given a function with this attribute as an argument, tf.function passes on the bare one.
        del hooked.__wrapped__
        with contextlib.suppress(ValueError):
            hooked.__signature__ = inspect.signature(block)  # type: ignore[attr-defined]
        return _HookedModule(block, hooked) if isinstance(block, tf.Module) else hooked

    def apply_to(
        self, model: keras.Model, *, layers: Iterable[keras.Layer] | None = None
    ) -> ModelHooks:
        """Puts the hooks on a model's layers, in place, each layer as one block.

        The model keeps its weights and its saved format, and the hooks are not saved with it. They
        take effect at the next step of `fit` or of a Trainer; a `tf.function` of your own must be
        traced afterwards.

        Args:
            model: A Keras model.
            layers: The layers to hook, at any depth. By default `model.layers`, with each nested
                model replaced by its own layers.

        Returns:
            A handle whose `remove()` takes the hooks off.

        Raises:
            ValueError: If there is no layer, one is not in the model, or one already has hooks.
        """
        return ModelHooks(self._pair, model, layers)


class _HookedModule(tf.Module):
    """Keeps a module's variables within reach of whatever holds its hooked version."""

    def __init__(self, module: tf.Module, hooked: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self._hooked = hooked

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._hooked(*args, **kwargs)


@tapes.hide_from_autograph
def saved_tensors_hooks(
    pack: Callable[[tf.Tensor], Any], unpack: Callable[[Any], tf.Tensor], *, lossy: bool = False
) -> SavedTensorsHooks:
    """Chooses how a block keeps the activations that its backward pass will need.

    The forward pass runs once and its results do not change. Hooked blocks cannot be nested, and
    their gradients cannot be differentiated again.

    Args:
        pack: Gets each floating-point activation that the backward pass will need, and returns
            any nest of tensors. Leaves that are not tensors reach `unpack` unchanged.
        unpack: Gets that nest when the block's gradient arrives, and returns a tensor of the
            activation's dtype and shape.
        lossy: Set it if `unpack` gives back only an approximation. Activations in which a small
            error would ruin the gradient then bypass the hooks: the inputs and result of a
            maximum, divisors, broadcast factors such as a normalisation's statistics, and a softmax
            or sigmoid that the block returns.

    Returns:
        A decorator for a layer or a function.

    Example:
        >>> hooks = saved_tensors_hooks(
        ...     lambda x: (tf.cast(x, tf.float16), x.dtype), lambda kept: tf.cast(*kept), lossy=True
        ... )
        >>> x = tf.constant([0.0, 1.0])
        >>> with tf.GradientTape() as tape:
        ...     tape.watch(x)
        ...     y = hooks(tf.square)(x)
        >>> tape.gradient(y, x).numpy().tolist()
        [0.0, 2.0]
    """
    return SavedTensorsHooks(pack, unpack, lossy=lossy)
