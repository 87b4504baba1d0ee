"""The objects in a run's checkpoints, and whether those that were stored fit them."""

import json
import reprlib
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_accum.devices import HOST
from tf_accum.frameworks import models
from tf_accum.internals import checkpoints, graphs
from tf_accum.replicas import process_of
from tf_accum.resuming import choice, replica_state
from tf_accum.resuming.optimizer_kind import guess_kind, kind_of
from tf_accum.resuming.saved import Saved
from tf_accum.training.automatic import TRAIN
from tf_accum.training.optimizer import accumulation_of
from tf_accum.training.step import TrainStep


class Contents:
    """The model, the optimizer with its window, the sizes, and `extra`.

    Attributes:
        owner: `choice.TRAINER` or `choice.FIT`. Neither resumes the other's checkpoints.
    """

    def __init__(self, step: TrainStep, owner: str, extra: Mapping[str, Any]) -> None:
        _check_trackable(extra)
        self.model, self.owner = step.model, owner
        self._step, self._extra = step, dict(extra)
        strategy = self.model.distribute_strategy
        self._process, processes = process_of(strategy)
        self._replicas = [strategy.num_replicas_in_sync, processes]

    @property
    def chosen_sizes(self) -> Any:
        """Changes when training has chosen a size that a resumed run might not choose again."""
        automatic = self._step.automatic
        own = automatic and automatic.sizers[TRAIN].decisions.summary
        return self._step.joiner.whole.chosen_sizes or own

    def to_write(self, pipelines: int, progress: list[int], sums: dict[str, Any]) -> dict[str, Any]:
        """`sums` are the checksums of the checkpoint's other files."""
        about = {
            "optimizer": kind_of(self._optimizer),
            "inputs": sums,
            "owner": self.owner,
            "replicas": self._replicas,
            "model": _checksum_of_shapes(self.model.variables),
        }
        texts = {"about": json.dumps(about, sort_keys=True)}
        if self._step.automatic:
            texts["sizes"] = self._step.automatic.export()
        if joined := self._step.joiner.export():
            texts["joined"] = joined
        numbers = {"layout": [choice.FORMAT_VERSION, self._shapes, pipelines], "progress": progress}
        with tf.device(HOST):
            own = {name: graphs.local_variable(x, tf.string) for name, x in texts.items()}
            own |= {name: graphs.local_variable(x, tf.int64) for name, x in numbers.items()}
        return self._objects() | own

    def _objects(self) -> dict[str, Any]:
        noise = accumulation_of(self.model.optimizer).noise
        return {
            "model": self.model,
            "optimizer": self.model.optimizer,
            # Keras hides random states, and the layers in lists, from TensorFlow's search.
            "variables": list(self.model.variables),
            "extra": self._extra,
            **_hidden_state(self.model.optimizer),
            **({"noise_scale": noise.variables} if noise else {}),
        }

    @property
    def _optimizer(self) -> Any:
        return accumulation_of(self.model.optimizer).optimizer

    @property
    def _shapes(self) -> int:
        return _checksum_of_shapes([*self.model.variables, *self.model.optimizer.variables])

    def check_owner(self, saved: Saved) -> None:
        if (owner := saved.stored.owner) != self.owner:
            raise _refusal(saved, f"was written by a {owner}, and a {self.owner} cannot resume it")

    def check_kind(self, saved: Saved) -> None:
        """Refuses what it can without an optimizer that is built."""
        about, optimizer = saved.stored.about, self._optimizer
        kind = about.get("optimizer") or guess_kind(saved.stored.optimizer_variables, optimizer)
        shapes = _checksum_of_shapes(self.model.variables)
        if kind != kind_of(optimizer):
            own = f"this {self.owner} has {kind_of(optimizer)}"
            raise _refusal(saved, f"is of another optimizer, {kind}, and {own}")
        if models.is_all_built(self.model) and about.get("model", shapes) != shapes:
            raise _refusal(saved, "is of a model with other shapes or dtypes")

    def check_shapes(self, saved: Saved) -> None:
        if saved.stored.shapes != self._shapes:
            raise _refusal(saved, "is of a model or optimizer with other shapes or dtypes")
        if misfit := next(saved.bundle().misfits(tf.train.Checkpoint(extra=self._extra)), None):
            raise _refusal(saved, f"holds {misfit}")

    def restore(self, saved: Saved, is_left: Callable[[Any], bool] = lambda _: False) -> None:
        """All but the running metrics, and the seeds of which `is_left` is true."""
        objects = self._objects()
        objects["variables"] = [tf.Module() if is_left(x) else x for x in self.model.variables]
        if "optimizer_variables" in objects and not saved.stored.about:
            warnings.warn(
                f"{saved.name} is of a release that did not store the state of the optimizers "
                "within another. All else is restored, but theirs starts again.",
                stacklevel=2,
            )
        saved.restore(objects)
        if self._replicas[0] > 1 and self._has_same_replicas(saved):
            replica_state.load(self.model, self._state_of(saved, self._process))
        self.restore_sizes(saved)

    def restore_sizes(self, saved: Saved) -> None:
        if self._step.automatic and (sizes := saved.bundle().value("sizes")):
            self._step.automatic.load(sizes.decode())
        self._step.joiner.load(saved.bundle().value("joined"))

    def restore_metrics(self, saved: Saved) -> None:
        """For a checkpoint that holds them."""
        if self._has_same_replicas(saved):
            state = self._state_of(saved, self._process)
        else:
            states = [self._state_of(saved, i) for i in range(saved.stored.about["replicas"][1])]
            local = self._replicas[0] // self._replicas[1]
            state = replica_state.pooled_metrics(states, local, self._process == 0)
        replica_state.load_metrics(self.model, state)

    def _has_same_replicas(self, saved: Saved) -> bool:
        return saved.stored.about.get("replicas") == self._replicas

    def _state_of(self, saved: Saved, process: int) -> dict[str, Any]:
        return saved.bundle(f".replicas-{process}").notes()


def _refusal(saved: Saved, fault: str) -> ValueError:
    return ValueError(f"{saved.name} {fault}. Use another folder. Nothing was restored.")


def _checksum_of_shapes(variables: Iterable[Any]) -> int:
    return zlib.crc32(repr([(tuple(each.shape), each.dtype) for each in variables]).encode())


def _hidden_state(optimizer: Any) -> dict[str, Any]:
    """Keras hides the optimizers within a MultiOptimizer from TensorFlow's search."""
    found = set(map(id, tf.train.TrackableView(optimizer).descendants()))
    is_whole = found.issuperset(map(id, optimizer.variables))
    return {} if is_whole else {"optimizer_variables": list(optimizer.variables)}


def _check_trackable(extra: Mapping[str, Any]) -> None:
    """A checkpoint would pass over anything else in silence."""
    for name, value in extra.items():
        for part in tf.nest.flatten(value):
            if not isinstance(part, checkpoints.Trackable):
                raise TypeError(
                    f"extra_state[{name!r}] holds {reprlib.repr(part)}, which no checkpoint can "
                    "store. Put it in a tf.Variable."
                )
