"""Names, lists and removes the files of a run's folder. docs/checkpoints.md describes them."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import uuid
import weakref
import zlib

import tensorflow as tf

from tf_accum.internals import checkpoints

SET_ASIDE = "set-aside"
# What the pointer file names while the folder is being emptied.
FINISHED = "finished"
_POINTER = "checkpoint"
_RUN_ID = "run-id"
_BUNDLE = r"\.(index|data-\d+-of-\d+)(\.tempstate\d+)?"
_PART = rf"part-\d+-of-\d+{_BUNDLE}"
_NAME = re.compile(
    rf"ckpt-(?P<number>[1-9]\d*)(?P<own>\.(input|replicas)-\d+)?"
    rf"({_BUNDLE}|\.{_PART}|(?P<folder>_temp))"
)
_UNFINISHED = re.compile(rf".*(_temp|\.tempstate\d+|\.{_PART})")
_UNFINISHED_POINTER = re.compile(rf"{_POINTER}\.tmp[0-9a-f]{{32}}")
_PATTERN_CHARACTERS = re.compile(r"[*?\[\\]")
gfile = tf.io.gfile


class Files:
    """The listing says which checkpoints there are. The pointer file is only a witness."""

    def __init__(self, path: str | os.PathLike[str], argument: str = "checkpoint_dir") -> None:
        """`argument` is the user's name for `path`."""
        path = os.fspath(path).removeprefix("file://")
        # An earlier release took "~" as it stands, and its runs are still there.
        self.path = path if os.path.isdir(path) else os.path.expanduser(path)
        self.is_pattern = bool(_PATTERN_CHARACTERS.search(self.path))
        if not path or (self.is_pattern and "://" in path):
            raise ValueError(
                f"{argument} is {path!r}, but TensorFlow cannot find checkpoints in a folder "
                "whose name is empty, or is a URL with any of * ? [ \\. Choose another."
            )
        if gfile.exists(self.path) and not gfile.isdir(self.path):
            raise ValueError(f"{argument} is {self.path!r}, which is a file.")

    def prefix(self, number: int) -> str:
        return os.path.join(self.path, f"ckpt-{number}")

    def readable(self, number: int) -> str:
        """`prefix`, for TensorFlow's readers. They use it both as a pattern and as a name."""
        folder = self._link if self.is_pattern else self.path
        return os.path.join(folder, f"ckpt-{number}")

    @functools.cached_property
    def _link(self) -> str:
        """It lasts, because some state is restored only at its first use."""
        holder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, holder, ignore_errors=True)
        os.symlink(os.path.abspath(self.path), link := os.path.join(holder, "run"))
        return link

    def numbers(self) -> list[int]:
        """Those of the checkpoints of which there is any file, the newest first."""
        return sorted({int(found["number"]) for found in self._ours()}, reverse=True)

    def stamp(self, number: int) -> int | None:
        """Tells one checkpoint from another of the same number: its index has checksums of all."""
        return checksum(f"{self.prefix(number)}.index")

    def checksums_of_parts(self, number: int) -> dict[str, int | None]:
        """Those of each process's own files, by what follows the prefix in their names."""
        return {
            found[0].removeprefix(f"ckpt-{number}"): checksum(self._at(found[0]))
            for found in self._ours(number)
            if found["own"] and not _UNFINISHED.fullmatch(found[0])
        }

    def pointer(self) -> str | None:
        """The name in the pointer file: None if there is no such file, and "" if it is damaged."""
        if not gfile.exists(self._at(_POINTER)):
            return None
        with contextlib.suppress(ValueError):
            if state := tf.train.get_checkpoint_state(self.path):
                return os.path.basename(state.model_checkpoint_path)
        return ""

    def is_cut_short(self, number: int, pointer: str | None) -> bool:
        """Whether a checkpoint that is not whole never was, because its save did not end."""
        if number <= number_in(pointer) or (not pointer and number > 1):
            return False
        main = [found for found in self._ours(number) if not found["own"]]
        return not main or any(_UNFINISHED.fullmatch(found[0]) for found in main)

    def clear_unfinished(self) -> None:
        """Removes what killed saves have left. A live save's files look the same."""
        names = [found[0] for found in self._ours() if _UNFINISHED.fullmatch(found[0])]
        for name in (*names, *filter(_UNFINISHED_POINTER.fullmatch, self._list())):
            self._remove(name)

    def delete(self, number: int) -> None:
        for found in self._ours(number):
            self._remove(found[0])

    def clear(self) -> None:
        """Deletes the run. From the first write on, a new run takes the folder for empty."""
        checkpoints.write_pointer(self.path, [self._at(FINISHED)])
        self.clear_unfinished()
        for number in self.numbers():
            self.delete(number)
        for name in filter(self._list().__contains__, (_RUN_ID, _POINTER)):
            self._remove(name)

    def remove_if_empty(self) -> None:
        # An object store has no folder of its own, and a mount point cannot go.
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def run_id(self) -> str:
        """Makes one up, unless the folder has one."""
        if not gfile.exists(path := self._at(_RUN_ID)) or not gfile.stat(path).length:
            gfile.makedirs(self.path)
            with gfile.GFile(path, "w") as file:
                file.write(uuid.uuid4().hex)
        return f"{checksum(path):08x}"

    def set_aside(self, number: int) -> None:
        gfile.makedirs(self._at(SET_ASIDE))
        for found in self._ours(number):
            if not found["folder"]:
                gfile.rename(self._at(found[0]), self._at(SET_ASIDE, found[0]), overwrite=True)

    def point_at(self, newest: int, keep: int | None = None) -> None:
        """Writes the pointer file, and then deletes all but `keep` checkpoints."""
        numbers = self.numbers()
        kept = [n for n in numbers if n <= newest and gfile.exists(f"{self.prefix(n)}.index")]
        if not (kept := kept[:keep]):
            return
        checkpoints.write_pointer(self.path, [self.prefix(number) for number in reversed(kept)])
        for number in numbers:
            if keep and number < kept[-1]:
                self.delete(number)

    def _ours(self, number: int | None = None) -> list[re.Match[str]]:
        found = filter(None, map(self._match, self._list()))
        return [each for each in found if number in (None, int(each["number"]))]

    def _match(self, name: str) -> re.Match[str] | None:
        found = _NAME.fullmatch(name)
        if found and found["folder"]:
            path = self._at(name)
            if os.path.islink(path) or not gfile.isdir(path):
                return None
            return found if all(re.fullmatch(_PART, each) for each in self._list(name)) else None
        return found

    def _list(self, *within: str) -> list[str]:
        try:
            return [name.rstrip("/") for name in gfile.listdir(self._at(*within))]
        except tf.errors.NotFoundError:
            return []

    def _remove(self, name: str) -> None:
        (gfile.rmtree if name.endswith("_temp") else gfile.remove)(self._at(name))

    def _at(self, *names: str) -> str:
        return os.path.join(self.path, *names)


def number_in(pointer: str | None) -> int:
    """0 unless it names one of a run's checkpoints."""
    found = re.fullmatch(r"ckpt-(\d+)", pointer or "")
    return int(found[1]) if found else 0


def checksum(path: str) -> int | None:
    """None if there is no such file."""
    value = 0
    try:
        with gfile.GFile(path, "rb") as file:
            while chunk := file.read(2**20):
                value = zlib.crc32(chunk, value)
    except tf.errors.NotFoundError:
        return None
    return value
