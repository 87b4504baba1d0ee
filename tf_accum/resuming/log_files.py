"""Takes callbacks' log files back to a checkpoint, so that a resumed run doubles no entry."""

import contextlib
import os
from typing import Any

import keras
import tensorflow as tf

from tf_accum.frameworks.keras3 import callbacks
from tf_accum.overrides import overriding

gfile = tf.io.gfile


class CsvFile:
    """A checkpoint holds the whole file, because `CSVLogger` empties it as training begins."""

    def __init__(self, logger: keras.callbacks.CSVLogger, stack: contextlib.ExitStack) -> None:
        self._logger, self._stack = logger, stack

    def export(self) -> dict[str, Any]:
        logger = self._logger
        return {"path": logger.filename, "text": _read(logger.filename), "keys": logger.keys}

    def load(self, stored: dict[str, Any] | None, epoch: int) -> None:
        """`epoch` is the first that has no row in `stored`."""
        logger, path = self._logger, self._logger.filename
        if stored is None or path == os.devnull:
            return
        logger.csv_file.close()
        text, found = stored["text"], _read(path)
        if text.startswith(found):
            _write(path, text)
        elif found.startswith(text) and (text or path == stored["path"]):
            later = found.removeprefix(text).splitlines(keepends=True)
            header, later = ([], later) if text else (later[:1], later[1:])
            _write(path, b"".join([text, *header, *self._of_others(later, epoch)]))
        self._stack.enter_context(overriding(logger, append=True, append_header=True))
        keras.callbacks.CSVLogger.on_train_begin(logger)
        logger.keys = stored["keys"]

    def _of_others(self, rows: list[bytes], epoch: int) -> list[bytes]:
        """Leaves out those that this run wrote after the save. Another may have added more."""
        for index, row in enumerate(rows):
            if row.partition(self._logger.sep.encode())[0] != b"%d" % (epoch + index):
                return rows[index:]
        return []


class EventFiles:
    """Those of a `TensorBoard`. Their names end in the run's id, so no other run's are touched."""

    def __init__(
        self, board: keras.callbacks.TensorBoard, run_id: str, stack: contextlib.ExitStack
    ) -> None:
        self._board, self._suffix = board, f".v2.{run_id}"
        stack.enter_context(callbacks.naming_event_files(board, self._suffix))
        self._earlier = self._sizes()

    def export(self) -> dict[str, int]:
        callbacks.flush_events(self._board)
        return self._sizes()

    def load(self, stored: dict[str, int] | None, epoch: int) -> None:
        for name, size in self._earlier.items():
            path, kept = self._path_of(name), (stored or {}).get(name, 0)
            if not kept:
                gfile.remove(path)
            elif kept < size:
                # TensorBoard reads every file with "tfevents" in its name.
                temporary = os.path.join(os.path.dirname(path), f"cutting{self._suffix}.tmp")
                _write(temporary, _read(path)[:kept])
                gfile.rename(temporary, path, overwrite=True)

    def _sizes(self) -> dict[str, int]:
        folders = [name for name in callbacks.EVENT_FOLDERS if gfile.isdir(self._path_of(name))]
        names = [
            f"{name}/{each}" for name in folders for each in gfile.listdir(self._path_of(name))
        ]
        own = [name for name in names if name.endswith(self._suffix)]
        return {name: gfile.stat(self._path_of(name)).length for name in own}

    def _path_of(self, name: str) -> str:
        return os.path.join(self._board.log_dir, name)


def _read(path: str) -> bytes:
    if path == os.devnull or not gfile.exists(path):
        return b""
    with gfile.GFile(path, "rb") as file:
        return file.read()


def _write(path: str, content: bytes) -> None:
    with gfile.GFile(path, "wb") as file:
        file.write(content)
