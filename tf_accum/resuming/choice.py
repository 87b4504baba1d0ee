"""Chooses the checkpoint that a run resumes from."""

import dataclasses
import json
from typing import Any

from tf_accum.formats import check_version
from tf_accum.resuming.bundle import Bundle, Damaged
from tf_accum.resuming.files import FINISHED, SET_ASIDE, Files, checksum, number_in

FORMAT_VERSION = 1
# What may have written a checkpoint.
TRAINER, FIT = "Trainer", "fit"


@dataclasses.dataclass
class Stored:
    """A checkpoint of which every file that this run needs has been read.

    Attributes:
        shapes: The checksum of the variables' shapes and dtypes.
        pipelines: The number of input pipelines.
        about: The checkpoint's "about", which is empty if the first release wrote it.
        optimizer_variables: Their names.
        has_nan: Whether the first release wrote it, with a NaN in the model or the optimizer.
    """

    number: int
    shapes: int
    pipelines: int
    about: dict[str, Any]
    optimizer_variables: list[str]
    has_nan: bool

    @property
    def owner(self) -> str:
        return self.about.get("owner", TRAINER)


def examine(files: Files, number: int, pipelines: int) -> Stored:
    """Raises `Damaged`. The data's places count only if they are those of `pipelines`."""
    prefix = files.prefix(number)
    if files.stamp(number) is None:
        raise Damaged("its index is missing")
    bundle = Bundle(files.readable(number))
    if (layout := bundle.value("layout")) is None:
        raise _foreign(prefix)
    version, shapes, stored_pipelines = layout.tolist()[:3]
    check_version(f"{prefix} has", version, FORMAT_VERSION)
    about = json.loads(bundle.value("about") or "{}")
    with_nan = [key for key in bundle.verify() if not key.startswith("extra/")]
    read_places = pipelines if stored_pipelines == pipelines else 0
    _check_parts(files, number, read_places, about.get("inputs", {}))
    names = bundle.variable_names("optimizer")
    return Stored(number, shapes, stored_pipelines, about, names, bool(with_nan and not about))


def _check_parts(files: Files, number: int, pipelines: int, sums: dict[str, int]) -> None:
    # Ours come first, as TensorFlow trusts the lengths in an iterator's state before it checks it.
    for suffix, expected in sums.items():
        if suffix.startswith(".input") and not pipelines:
            continue
        if (found := checksum(files.prefix(number) + suffix)) != expected:
            state = "missing" if found is None else "not as it was written"
            raise Damaged(f"ckpt-{number}{suffix} is {state}")
    for pipeline in range(pipelines):
        if f".input-{pipeline}.index" not in sums:
            Bundle(f"{files.readable(number)}.input-{pipeline}").verify()


def choose(files: Files, pipelines: int) -> tuple[Stored | None, str | None]:
    """Returns the newest whole checkpoint, or None for a new run; and any warning."""
    # A run that is training meanwhile writes the pointer last, so it is read first.
    pointer = files.pointer()
    if pointer == FINISHED:
        return None, None
    chosen, faults = None, {}
    for number in sorted({*files.numbers(), number_in(pointer)} - {0}, reverse=True):
        try:
            found = examine(files, number, pipelines)
        except Damaged as damage:
            if not files.is_cut_short(number, pointer):
                faults[number] = f"is damaged ({damage})"
            continue
        if not found.has_nan:
            chosen = found
            break
        # If all have one, it may be meant.
        chosen, faults[number] = chosen or found, "holds NaN"
    newer = "; ".join(
        f"ckpt-{number} {fault}"
        for number, fault in faults.items()
        if chosen is None or number > chosen.number
    )
    if chosen and newer:
        return chosen, (
            f"In {files.path}, {newer}. The run resumes from ckpt-{chosen.number}, and training "
            f"moves the later files to {SET_ASIDE}/."
        )
    if chosen and 0 < number_in(pointer) < chosen.number and pointer == files.pointer():
        return chosen, (
            f"The file 'checkpoint' in {files.path} names {pointer}, but the run resumes from the "
            f"newer ckpt-{chosen.number}. To go back, move the later checkpoints away."
        )
    if chosen:
        return chosen, None
    if newer or pointer == "":
        newer = newer or "the file 'checkpoint' is damaged, and there is no other"
        raise ValueError(
            f"No checkpoint in {files.path} is whole: {newer}. Bring back the files, or use "
            "another folder to start again. Nothing was restored or overwritten."
        )
    if pointer:
        raise _foreign(f"{pointer} in {files.path}")
    return None, None


def _foreign(what: str) -> ValueError:
    return ValueError(
        f"{what} was not written by a Trainer or by tf_accum.BackupAndRestore. Use another folder."
    )
