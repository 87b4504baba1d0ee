"""Lets Keras's `fit` be killed at any moment and resumed exactly."""

from tf_accum.backup.callback import BackupAndRestore

__all__ = ["BackupAndRestore"]
