"""The config and the class that an `AccumulatingOptimizer` shows, to users and to Keras's files.

With nothing ever pending, both are the wrapped optimizer's. Otherwise they are of both optimizers,
and Keras's files name the wrapper.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import keras

from tf_accum.formats import check_version
from tf_accum.training.accumulation import Accumulation
from tf_accum.updates.rules import LazyAdam
from tf_accum.windows import stored

_ARGUMENTS = "name", "steps", "weight_per_update", "reduction", "noise_scale", "component"
# A config's other entries are the wrapped optimizer's.
_OWN_KEYS = *_ARGUMENTS, "format_version", "optimizer", "lacks"


class WrappedConfig(dict[str, Any]):
    """The wrapped optimizer's config, which `type(wrapper).from_config` can still take."""

    kind: Any


def class_of(wrapper: type, accumulation: Accumulation) -> type:
    wrapped: Any = type(accumulation.optimizer)
    return _subclass_of_both(wrapper, wrapped) if accumulation.spans_batches else wrapped


@functools.cache
def _subclass_of_both(wrapper: type, wrapped: type) -> type:
    """It has no instances."""
    both = type(wrapper.__name__, (wrapper, wrapped), {"__module__": wrapper.__module__})
    package, _, name = keras.saving.get_registered_name(wrapper).rpartition(">")
    # Each class that is registered is stored under the name, and the name loads the last of them.
    for each in (both, wrapper) if package else ():
        keras.saving.register_keras_serializable(package, name)(each)
    return both


def config_of(accumulation: Accumulation, name: str, lacks: str | None) -> dict[str, Any]:
    """`lacks` is what no file can hold, as `Caller.lost` names it."""
    wrapped = WrappedConfig(accumulation.optimizer.get_config())
    wrapped.kind = type(accumulation.optimizer)
    if not accumulation.spans_batches:
        return wrapped
    size, component = accumulation.settings.size, accumulation.settings.component
    return {
        **_without_own_keys(wrapped),
        # The others give the same result, wherever the file is opened.
        **({"component": component} if component == LazyAdam.__name__ else {}),
        "format_version": stored.FORMAT_VERSION,
        "name": name,
        "optimizer": keras.optimizers.serialize(accumulation.optimizer),
        "steps": 1 if callable(size.steps) else size.steps,
        "weight_per_update": None if size.weight == math.inf else size.weight,
        "reduction": accumulation.settings.reduction.lower(),
        "noise_scale": accumulation.noise is not None,
        "lacks": "steps" if callable(size.steps) else lacks,
    }


def arguments_in(config: Mapping[str, Any], custom_objects: Any) -> dict[str, Any]:
    """Those for the wrapper's constructor. A changed entry, such as the learning rate, counts."""
    version = config.get("format_version", 1)
    check_version("This optimizer was stored in", version, stored.FORMAT_VERSION)
    if "optimizer" not in config:
        raise ValueError("This config is a Keras optimizer's. Give it to that class's from_config.")
    wrapped = dict(config["optimizer"])
    wrapped["config"] = wrapped["config"] | _without_own_keys(config)
    own = {key: config[key] for key in _ARGUMENTS if key in config}
    return {"optimizer": keras.optimizers.deserialize(wrapped, custom_objects), **own}


def _without_own_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _OWN_KEYS}
