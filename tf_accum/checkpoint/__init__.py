"""Code that runs before a checkpoint is saved and after one is restored."""

from tf_accum.checkpoint.checkpoint import Checkpoint
from tf_accum.checkpoint.hook import SaveableHook

__all__ = ["Checkpoint", "SaveableHook"]
