"""TFDS builders that need no network. Importing this package registers their names."""

from tf_accum.data.builders.idx_folder import IdxFolder
from tf_accum.data.builders.uci_digits import UciDigits

__all__ = ["IdxFolder", "UciDigits"]
