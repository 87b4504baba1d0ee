"""The checkpoints of one Trainer. docs/checkpoints.md describes the files."""

import contextlib
import os
import re
import reprlib
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_accum.checkpoint import Checkpoint
from tf_accum.formats import check_version
from tf_accum.frameworks.keras3 import models
from tf_accum.internals import checkpoints, graphs
from tf_accum.registry import VariableStore
from tf_accum.replicas import process_of
from tf_accum.trainer.feed import Feed
from tf_accum.training.automatic import TRAIN, Automatic
from tf_accum.training.optimizer import accumulation_of

FORMAT_VERSION = 1
_NEW_DATA = (
    "To go on with other data, make a Trainer with the old dataset, and give its model and "
    "optimizer to another, with a new checkpoint_dir."
)


class RunFolder:
    """Each pipeline's place is written first, and the folder's index last, in one rename.

    So a kill at any moment leaves the previous checkpoint whole, and still the latest.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: keras.Model,
        feed: Feed,
        extra: Mapping[str, Any],
        keep: int,
        automatic: Automatic | None,
        barrier: Callable[[], Any],
    ) -> None:
        self._path = os.fspath(path)
        if not self._path or re.search(r"[*?\[\\]", self._path):
            raise ValueError(
                f"checkpoint_dir is {self._path!r}, but TensorFlow cannot find checkpoints in "
                "a folder whose name is empty or has any of * ? [ \\. Choose another."
            )
        if tf.io.gfile.exists(self._path) and not tf.io.gfile.isdir(self._path):
            raise ValueError(f"checkpoint_dir is {self._path!r}, which is a file.")
        _check_trackable(extra)
        self._resumed = False
        self._model, self._feed, self._barrier = model, feed, barrier
        self._process, _ = process_of(model.distribute_strategy)
        shapes = [(tuple(v.shape), v.dtype) for v in (*model.variables, *model.optimizer.variables)]
        self._layout = [FORMAT_VERSION, zlib.crc32(repr(shapes).encode()), feed.pipelines]
        self._progress = graphs.local_variable([0, 0], tf.int64)
        self._automatic, self._sizes_saved = automatic, 0
        with tf.device("/device:CPU:0"):
            self._sizes = graphs.local_variable("", tf.string)
        self._checkpoint = Checkpoint(
            model=model,
            optimizer=model.optimizer,
            # Keras hides random states, and the layers in lists, from TensorFlow's search.
            variables=list(model.variables),
            layout=graphs.local_variable(self._layout, tf.int64),
            progress=self._progress,
            extra=dict(extra),
            **({"sizes": self._sizes} if automatic else {}),
        )
        self._input = self._input_checkpoint()
        self._manager = tf.train.CheckpointManager(self._checkpoint, self._path, keep)

    @property
    def lacks_sizes(self) -> bool:
        """Whether training has chosen a size that a resumed run would have to measure again."""
        return self._sizes_saved != self._sizes_version

    @property
    def _sizes_version(self) -> int:
        return self._automatic.sizers[TRAIN].version if self._automatic else 0

    def restore(self) -> tuple[int, int] | None:
        """Returns the micro-batches used and dropped so far, or None if there is no checkpoint."""
        latest = self._manager.latest_checkpoint
        if latest is None:
            if tf.io.gfile.exists(os.path.join(self._path, "checkpoint")):
                raise ValueError(
                    f"The file 'checkpoint' in {self._path} is damaged. Mend or delete it."
                )
            return None
        store = VariableStore.from_checkpoint(latest)
        if "layout" not in store.names():
            raise ValueError(f"{latest} was not written by a Trainer. Use another checkpoint_dir.")
        version, shapes, pipelines = store.lookup("layout").numpy().tolist()[:3]
        check_version(f"{latest} has", version, FORMAT_VERSION)
        if shapes != self._layout[1]:
            raise ValueError(
                f"{latest} is of a model or optimizer with other shapes or dtypes. Use another "
                "checkpoint_dir. Nothing was restored."
            )
        self._checkpoint.restore(latest).expect_partial()
        self._checkpoint.layout.assign(self._layout)
        if self._automatic and (sizes := self._sizes.numpy()):
            self._automatic.load(sizes.decode())
        if pipelines == self._feed.pipelines:
            self._read_input(f"{latest}.input-{self._feed.pipeline}")
        else:
            warnings.warn(
                f"{latest} holds the places of {pipelines} input pipelines, and there are now "
                f"{self._feed.pipelines}. All else is restored, but the data starts again. Pass a "
                "Dataset, and not a function, to keep the place on any number of workers.",
                stacklevel=3,
            )
        used, dropped = self._progress.numpy().tolist()
        return used, dropped

    def _read_input(self, prefix: str) -> None:
        # A place that was stored fused needs its batch size unchanged, and does not say what that
        # was. It is of a run that did not split, and to split is to pass larger batches.
        splits = accumulation_of(self._model.optimizer).settings.micro_batch_size is not None
        failure = self._try_reading(prefix)
        if failure is not None and not splits:
            self._feed.restart(unfused=False)
            self._input = self._input_checkpoint()
            failure = self._try_reading(prefix)
        if failure is not None:
            older = ", or the run is of a release that had no micro_batch_size and must end without"
            raise ValueError(
                f"The dataset's place cannot be restored from {prefix}: that is damaged, or the "
                f"dataset is built differently now{older if splits else ''}. {_NEW_DATA} "
                f"TensorFlow says: {failure}"
            )
        self._resumed = True

    def _try_reading(self, prefix: str) -> str | None:
        """Returns why it failed."""
        try:
            self._input.read(prefix).expect_partial()
        except tf.errors.OpError as error:
            return error.message
        return None

    def _input_checkpoint(self) -> tf.train.Checkpoint:
        return tf.train.Checkpoint(
            iterator=self._feed.iterator,
            tensorflow_random=tf.random.get_global_generator(),
            keras_random=models.global_seed_generator().state,
        )

    def warn_of_no_data(self) -> None:
        warnings.warn(
            f"The run in {self._path} had already come to its data's end, and stays there even if "
            f"the dataset is now longer. {_NEW_DATA}",
            stacklevel=3,
        )

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.FailedPreconditionError as error:
            if not (self._resumed and "was expected to contain" in error.message):
                raise
            raise ValueError(
                f"The run in {self._path} began on a dataset of another length. {_NEW_DATA} "
                f"TensorFlow says: {error.message}"
            ) from error

    def save(self, used: int, dropped: int) -> None:
        """Every process must call this at the same point."""
        self._progress.assign([used, dropped])
        if self._automatic:
            self._sizes.assign(self._automatic.export())
            self._sizes_saved = self._sizes_version
        windows = accumulation_of(self._model.optimizer).placement.stored
        if self._model.distribute_strategy.num_replicas_in_sync > 1:
            # A restore puts all sums on one replica. Doing so now has both runs round alike.
            windows.load(windows.export())
        number = int(self._checkpoint.save_counter) + 1
        if self._process == self._feed.pipeline:
            self._write_input(os.path.join(self._path, f"ckpt-{number}.input-{self._process}"))
        self._barrier()
        if self._process == 0:
            self._manager.save()
            self._delete_old_inputs(number)
        else:
            # The others take part in the save's collectives, but their files are of no use.
            with tempfile.TemporaryDirectory() as folder:
                self._checkpoint.save(os.path.join(folder, "ckpt"))
        self._barrier()

    def _write_input(self, prefix: str) -> None:
        try:
            self._input.write(prefix)
        except (tf.errors.UnimplementedError, tf.errors.FailedPreconditionError) as error:
            if self._path in error.message:
                raise
            raise ValueError(
                "The dataset's place cannot be saved, as happens with from_generator and stateful "
                "random ops. Use stateless ops, as with Parser.next_seed. TensorFlow says: "
                f"{error.message}"
            ) from error

    def _delete_old_inputs(self, newest: int) -> None:
        kept = {os.path.basename(path) for path in self._manager.checkpoints}
        for name in tf.io.gfile.listdir(self._path):
            found = re.fullmatch(r"(ckpt-(\d+))\.input-\d+\.(index|data-\d+-of-\d+)", name)
            if found and found[1] not in kept and int(found[2]) < newest:
                tf.io.gfile.remove(os.path.join(self._path, name))


def _check_trackable(extra: Mapping[str, Any]) -> None:
    """A checkpoint would pass over anything else in silence."""
    for name, value in extra.items():
        for part in tf.nest.flatten(value):
            if not isinstance(part, checkpoints.Trackable):
                raise TypeError(
                    f"extra_state[{name!r}] holds {reprlib.repr(part)}, which no checkpoint can "
                    "store. Put it in a tf.Variable."
                )
