"""The training step, and the two ways into it: `accumulate` and `AccumulatingOptimizer`."""

from tf_accum.training.exactness import InexactWarning
from tf_accum.training.fit import accumulate, explain
from tf_accum.training.optimizer import AccumulatingOptimizer
from tf_accum.training.verifying.verify import verify

__all__ = ["AccumulatingOptimizer", "InexactWarning", "accumulate", "explain", "verify"]
