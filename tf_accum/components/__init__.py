"""The built-in implementations of the Accumulate and Update stages. Importing registers them."""

from tf_accum.components.accumulate import NativeAccumulator, PortableAccumulator
from tf_accum.components.fused import FusedAdam, FusedSgd
from tf_accum.components.generic import GenericUpdate
from tf_accum.components.replicated import ReplicatedUpdate

__all__ = [
    "FusedAdam",
    "FusedSgd",
    "GenericUpdate",
    "NativeAccumulator",
    "PortableAccumulator",
    "ReplicatedUpdate",
]
