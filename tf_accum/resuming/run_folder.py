"""The checkpoints of one run. docs/checkpoints.md describes the files."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_accum.checkpoint import Checkpoint
from tf_accum.distribute.peers import Peers
from tf_accum.resuming import choice, lock, replica_state
from tf_accum.resuming.bundle import Damaged
from tf_accum.resuming.contents import Contents
from tf_accum.resuming.files import FINISHED, Files
from tf_accum.resuming.notes import Notes
from tf_accum.resuming.saved import Saved

_READINGS = 10


class Place(Protocol):
    """Where a run is in its data.

    Attributes:
        pipeline: Which of the `pipelines` different datasets this process reads.
    """

    pipeline: int
    pipelines: int

    def write(self, prefix: str) -> None: ...


class LoopState(NamedTuple):
    """What a loop with callbacks adds to a checkpoint. The running metrics then go in too.

    Attributes:
        notes: Python values.
        callbacks: The callbacks' trackable objects, by name.
    """

    notes: dict[str, Any]
    callbacks: dict[str, Any]


class RunFolder:
    """Each process's own files are written first, then the rest, and only then is anything deleted.

    So a kill at any moment leaves a whole checkpoint. The chief makes each decision for all
    processes, which must therefore make the same calls.
    """

    def __init__(self, files: Files, contents: Contents, place: Place, keep: int) -> None:
        self.path = files.path
        self._files, self._contents, self._place, self._keep = files, contents, place, keep
        self._peers = Peers(contents.model.distribute_strategy)
        # The checkpoint that this run has last written or read; and the stamps of all that it
        # has seen, which only the chief knows.
        self._number = 0
        self._stamps: dict[int, int | None] = {}

    @property
    def latest(self) -> str | None:
        return self._files.prefix(self._number) if self._number else None

    def resume(self, read: Callable[[Saved], None]) -> Saved | None:
        """Has `read` take what it wants from the newest whole checkpoint, if there is one."""
        # Reading takes no lock, so a run that is training may delete what is being read.
        for _ in range(_READINGS):
            self._stamps = self._read_stamps()
            try:
                return self._resume(read)
            except (ValueError, Damaged, tf.errors.OpError):
                if self._peers.count > 1 or self._read_stamps() == self._stamps:
                    raise
        raise RuntimeError(
            f"{self.path} is in use: another run replaces its checkpoints faster than they can "
            "be read. Have that run keep more of them, or save less often."
        )

    def _read_stamps(self) -> dict[int, int | None]:
        numbers = [] if self._peers.index else self._files.numbers()
        return {number: self._files.stamp(number) for number in numbers}

    def _resume(self, read: Callable[[Saved], None]) -> Saved | None:
        pipelines = self._place.pipelines
        stored, warning = self._peers.on_chief(lambda: choice.choose(self._files, pipelines))
        if stored is None:
            return None
        self._contents.check_owner(saved := Saved(self._files, stored))
        if warning:
            warnings.warn(warning, stacklevel=4)
        read(saved)
        self._number = stored.number
        return saved

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Around the saves: keeps other runs out, and puts right what a dead one has left."""
        with contextlib.ExitStack() as stack:
            held = lock.locked(self.path)
            self._peers.on_chief(lambda: self._take_over(stack.enter_context(held)))
            yield

    def _take_over(self, is_locked: bool) -> None:
        self._check_not_advanced()
        files, pointer = self._files, self._files.pointer()
        if pointer == FINISHED:
            files.clear()
        for number in files.numbers():
            if number <= self._number:
                break
            if not files.is_cut_short(number, pointer):
                files.set_aside(number)
            elif is_locked:
                files.delete(number)
        if is_locked:
            files.clear_unfinished()
        files.point_at(self._number)

    def _check_not_advanced(self) -> None:
        for number in self._files.numbers():
            stamp = self._files.stamp(number)
            if stamp is not None and stamp == self._stamps.get(number):
                return
            with contextlib.suppress(Damaged):
                choice.examine(self._files, number, self._place.pipelines)
                owner = self._contents.owner
                raise RuntimeError(
                    f"Another run has written {self._files.prefix(number)} since this {owner} read "
                    f"the folder. Start a new {owner} to go on from there, or use another folder. "
                    "Nothing was overwritten."
                )

    def save(self, progress: list[int], loop: LoopState | None = None) -> None:
        """`progress` has the numbers of batches used and dropped."""
        # Where there are no locks, this is all that stands between two runs.
        self._peers.on_chief(self._check_not_advanced)
        number, process = self._number + 1, self._peers.index
        prefix = self._files.prefix(number)
        if process == self._place.pipeline:
            self._place.write(f"{prefix}.input-{process}")
        if state := replica_state.export(self._contents.model, with_metrics=loop is not None):
            tf.train.Checkpoint(notes=Notes(state)).write(f"{prefix}.replicas-{process}")
        self._peers.most(0)  # All processes have written their own files.
        sums = {} if process else self._files.checksums_of_parts(number)
        objects = self._contents.to_write(self._place.pipelines, progress, sums)
        if loop:
            objects |= {"notes": Notes(loop.notes), "callbacks": loop.callbacks}
        self._write(Checkpoint(**objects), number)
        self._number = number
        self._peers.on_chief(lambda: self._files.point_at(number, self._keep))

    def _write(self, checkpoint: Checkpoint, number: int) -> None:
        checkpoint.save_counter.assign(number)
        if self._peers.index:
            # The others take part in the save's collectives, but their files are of no use.
            with tempfile.TemporaryDirectory() as folder:
                checkpoint.write(os.path.join(folder, "ckpt"))
            return
        try:
            checkpoint.write(self._files.prefix(number))
        finally:
            self._stamps[number] = self._files.stamp(number)

    def run_id(self) -> str:
        """While `writing`: a random name that is the same each time that this run is started."""
        return self._peers.on_chief(self._files.run_id)

    def delete(self) -> None:
        """While `writing`: removes the run's files, and the folder if it holds no others."""

        def delete() -> None:
            self._files.clear()
            lock.remove(self.path)
            self._files.remove_if_empty()

        self._peers.on_chief(delete)
