"""The private TensorFlow names that `SaveableHook`, `Checkpoint` and a Trainer's folder rely on.

Subclasses elsewhere also override `Checkpoint._write`, `Trackable._trackable_children`,
`Trackable._serialize_to_tensors` and `Trackable._copy_trackable_to_cpu`.
"""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.checkpoint import checkpoint_context
from tensorflow.python.saved_model import registration
from tensorflow.python.trackable import data_structures
from tensorflow.python.training.saving import saveable_object_util

Trackable = tf.__internal__.tracking.Trackable
AutoTrackable = tf.__internal__.tracking.AutoTrackable
NoDependency = data_structures.NoDependency
register_checkpoint_saver = registration.register_checkpoint_saver
in_async_save_thread = checkpoint_context.in_async_metrics_context
ObjectGraph = trackable_object_graph_pb2.TrackableObjectGraph
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def write_pointer(folder: str, prefixes: list[str]) -> None:
    """Replaces the file that `tf.train.latest_checkpoint` reads. The last prefix is the latest."""
    tf.__internal__.train.update_checkpoint_state(
        folder, prefixes[-1], prefixes, save_relative_paths=True
    )


def checkpointed_objects(checkpoint: tf.train.Checkpoint) -> list[Any]:
    """Returns all that `checkpoint` saves. `TrackableView` differs when it has a `root`."""
    return checkpoint._saver._graph_view.breadth_first_traversal()[0]


def stores_values(trackable: Any) -> bool:
    """Whether the object itself, apart from its children, puts values into a checkpoint."""
    return bool(saveable_object_util.saveable_objects_from_trackable(trackable))


def add_child(parent: Any, name: str, child: Any) -> None:
    """Has checkpoints of `parent` hold `child`, and gives it any restore that waits for it."""
    parent._track_trackable(child, name, overwrite=True)
    parent._handle_deferred_dependencies(name, child)


def names_awaiting_restore(trackable: Any) -> list[str]:
    """Returns the attributes that a checkpoint has values for, but that do not exist yet."""
    return [name for name, values in trackable._deferred_dependencies.items() if values]


def finish_async_save(checkpoint: tf.train.Checkpoint) -> None:
    """Waits for the background save, if any, and raises its error, which `sync` does not."""
    saver = checkpoint._async_checkpointer_impl
    if saver is not None:
        saver.sync()
        saver._check_async_thread_error()


def discard_async_saver(checkpoint: tf.train.Checkpoint) -> None:
    """Makes the next async save take stock of the objects anew.

    The async saver is built once, from the constructor's arguments, and copies only the objects
    that existed at its first save.
    """
    saver = checkpoint._async_checkpointer_impl
    checkpoint._async_checkpointer_impl = None
    if saver is not None:
        saver._join_async_save_thread()
        saver._object_map = None  # `atexit` keeps the saver alive; let go of its copies.
        saver.checkpointer()._saver._object_map = None
    if checkpoint._root is None:
        children = tf.train.TrackableView.children(checkpoint)
        children.pop("save_counter", None)
        checkpoint._kwargs = NoDependency(children)


def async_save_counter(checkpoint: tf.train.Checkpoint) -> tf.Variable:
    """Returns the counter that async saves store, which is not `checkpoint.save_counter`."""
    return checkpoint._async_checkpointer().save_counter


def forget_async_options(checkpoint: tf.train.Checkpoint) -> None:
    """Stops `checkpoint` from handing restores to its async saver, as it does after a save."""
    checkpoint._checkpoint_options = None
