"""Reads the parts of the checkpoint that a run resumes from."""

from typing import Any

import tensorflow as tf

from tf_accum.checkpoint import Checkpoint
from tf_accum.internals import graphs
from tf_accum.resuming.bundle import Bundle
from tf_accum.resuming.choice import Stored
from tf_accum.resuming.files import Files


class Saved:
    """A `part` is what follows "ckpt-N" in the names of its files. The main one's is empty.

    Attributes:
        name: The checkpoint's prefix, for messages.
        source: The same, for TensorFlow's readers.
    """

    def __init__(self, files: Files, stored: Stored) -> None:
        self.stored = stored
        self.name, self.source = files.prefix(stored.number), files.readable(stored.number)
        self._files = files

    def bundle(self, part: str = "") -> Bundle:
        return Bundle(self.source + part)

    def restore(self, objects: dict[str, Any], part: str = "") -> None:
        # A link to the folder is on this machine alone, and not on the parameter servers.
        device = graphs.local_host() if self._files.is_pattern else None
        options = tf.train.CheckpointOptions(experimental_io_device=device)
        Checkpoint(**objects).read(self.source + part, options).expect_partial()
