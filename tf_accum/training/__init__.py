"""Accumulation for Keras optimizers, for `fit`, and in a training loop of its own."""

from tf_accum.training.exactness import InexactWarning
from tf_accum.training.fit import accumulate
from tf_accum.training.optimizer import AccumulatingOptimizer
from tf_accum.training.server import serve
from tf_accum.training.trainer import Trainer

__all__ = ["AccumulatingOptimizer", "InexactWarning", "Trainer", "accumulate", "serve"]
