"""The public accumulator classes."""

from tf_accum.accumulators.conditional import ConditionalAccumulator, SparseConditionalAccumulator
from tf_accum.accumulators.gradient import GradientAccumulator

__all__ = ["ConditionalAccumulator", "GradientAccumulator", "SparseConditionalAccumulator"]
