"""The types of the Update stage."""

from tf_accum.frameworks.keras3.optimizers import loss_scale, loss_scaler, unwrapped
from tf_accum.updates.step import Outcome, Result, Step

__all__ = ["Outcome", "Result", "Step", "loss_scale", "loss_scaler", "unwrapped"]
