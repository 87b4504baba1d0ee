"""A training loop that can be killed at any moment and resumed exactly."""

from tf_accum.trainer.trainer import Trainer

__all__ = ["Trainer"]
