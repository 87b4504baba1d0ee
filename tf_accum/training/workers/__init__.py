"""Keras's `fit`, `evaluate` and `predict` under MultiWorkerMirroredStrategy."""

from tf_accum.training.workers.loop import serve

__all__ = ["serve"]
