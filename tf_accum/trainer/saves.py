"""When a Trainer saves, and what it resumes from."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tf_accum.resuming import randomness
from tf_accum.resuming.choice import TRAINER
from tf_accum.resuming.contents import Contents
from tf_accum.resuming.files import Files
from tf_accum.resuming.run_folder import LoopState, RunFolder
from tf_accum.resuming.saved import Saved
from tf_accum.trainer.feed import Feed
from tf_accum.trainer.place import FeedPlace
from tf_accum.trainer.runner import Runner
from tf_accum.training.step import TrainStep


class Saves:
    """For a Trainer that has a `checkpoint_dir`.

    Attributes:
        resumed_after: The number of batches that the run had used when it was restored.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        step: TrainStep,
        runner: Runner,
        feed: Feed,
        extra: Mapping[str, Any],
        keep: int,
        every: int,
    ) -> None:
        files = Files(path)
        self.contents, self.place = Contents(step, TRAINER, extra), FeedPlace(feed, files.path)
        self.folder = RunFolder(files, self.contents, self.place, keep)
        self.resumed_after = 0
        self._runner, self._every = runner, every
        self.note_save(0)

    def restore(self) -> Saved | None:
        def read(saved: Saved) -> None:
            # All that may be refused comes before the first change to the user's objects.
            self.contents.check_kind(saved)
            self.contents.check_shapes(saved)
            self.place.restore(saved)
            self.contents.restore(saved)
            self.resumed_after, self._runner.dropped = saved.bundle().value("progress").tolist()

        saved = self.folder.resume(read)
        self.note_save(self.resumed_after)
        return saved

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if self._runner.any_process(self.place.misfit is not None)[0]:
            raise self.place.refusal()
        self.place.warn_if_unseeded()
        with self.place.explaining_errors(), self.folder.writing():
            yield

    def warn_of_unsaved_draws(self) -> None:
        randomness.warn_of_unsaved_draws(self._runner.training_graphs())

    def is_due(self, used: int) -> bool:
        before, sizes = self._saved_at
        return used // self._every > before // self._every or sizes != self.contents.chosen_sizes

    def save(self, used: int, loop: LoopState | None) -> None:
        with self._runner.saving():
            self.folder.save([used, self._runner.dropped], loop)

    def note_save(self, used: int) -> None:
        """Also of one that was due and left out."""
        self._saved_at = used, self.contents.chosen_sizes
