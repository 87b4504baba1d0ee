"""The built-in components, and the types that one of your own needs. Importing registers them."""

from tf_accum.training.plans.plan import Batch, Gathered
from tf_accum.training.plans.split import OnePass, TwoPasses
from tf_accum.training.plans.whole_batch import WholeBatch
from tf_accum.updates.generic import GenericUpdate
from tf_accum.updates.replicated import ReplicatedUpdate
from tf_accum.updates.rules import (
    FusedAdagrad,
    FusedAdam,
    FusedLion,
    FusedRmsprop,
    FusedSgd,
    LazyAdam,
)
from tf_accum.updates.step import Outcome, Result, Step
from tf_accum.windows.accumulate import NativeAccumulator, PortableAccumulator
from tf_accum.windows.window import Added, Counters, Kind, MicroBatch, Taken, Window

__all__ = [
    "Added",
    "Batch",
    "Counters",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLion",
    "FusedRmsprop",
    "FusedSgd",
    "Gathered",
    "GenericUpdate",
    "Kind",
    "LazyAdam",
    "MicroBatch",
    "NativeAccumulator",
    "OnePass",
    "Outcome",
    "PortableAccumulator",
    "ReplicatedUpdate",
    "Result",
    "Step",
    "Taken",
    "TwoPasses",
    "WholeBatch",
    "Window",
]
