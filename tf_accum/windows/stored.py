"""The stored format of a window, read and written with NumPy. docs/checkpoints.md defines it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_accum.formats import check_version
from tf_accum.gradients import sum_dtype
from tf_accum.windows.window import Kind, Stored, invalid, label

# That of a window of gradients, and that of one which keeps its batches.
FORMAT_VERSION, WITH_BATCHES = 1, 2
_SCALARS = ("format_version", "count", "dropped", "global_step", "total_weight")
_VECTORS = ("dtypes", "ranks", "dims", "kinds", "row_counts", "rows", "row_weights")
FIELDS: dict[str, tf.DType] = dict.fromkeys(_SCALARS + _VECTORS, tf.int64) | {
    "total_weight": tf.float64,
    "row_weights": tf.float64,
    "sums32": tf.float32,
    "sums64": tf.float64,
}
DTYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)


class Rows(NamedTuple):
    indices: np.ndarray
    values: np.ndarray


Sum = np.ndarray | Rows | None


@dataclasses.dataclass(frozen=True)
class Contents:
    """A window whose shapes are all known."""

    sums: Sequence[Sum]
    count: int = 0
    dropped: int = 0
    global_step: int = 0
    total_weight: float = 0.0


def kind_of(total: Sum) -> Kind:
    return Kind.NONE if total is None else Kind.SPARSE if isinstance(total, Rows) else Kind.DENSE


def encode(contents: Contents, specs: Sequence[tf.TensorSpec]) -> Stored:
    parts: dict[str, list] = {name: [] for name in FIELDS if name not in _SCALARS}
    for spec, total in zip(specs, contents.sums, strict=True):
        rows, values = total if isinstance(total, Rows) else (np.zeros(0), total)
        parts["dtypes"].append([DTYPES.index(spec.dtype)])
        parts["ranks"].append([spec.shape.rank])
        parts["dims"].append(spec.shape.as_list())
        parts["kinds"].append([kind_of(total)])
        parts["row_counts"].append([len(rows)])
        parts["rows"].append(rows)
        if values is not None:
            parts[_sums_field(spec)].append(values)
    stored = {"format_version": FORMAT_VERSION} | vars(contents)
    for name, pieces in parts.items():
        dtype = FIELDS[name].as_numpy_dtype
        stored[name] = np.concatenate(
            [np.asarray(p, dtype).ravel() for p in [np.zeros(0), *pieces]]
        )
    return {name: tf.constant(stored[name], dtype) for name, dtype in FIELDS.items()}


def check_fields(stored: Stored, latest: int = FORMAT_VERSION) -> dict[str, np.ndarray]:
    """Returns the fields as arrays, if they are those of a format that this release reads."""
    arrays = {name: np.asarray(stored[name]) for name in FIELDS if name in stored}
    version = arrays.get("format_version", np.zeros([], np.int64))
    if version.shape == () and version.dtype == np.int64:
        check_version("The stored window has", int(version), latest, _refusal)
    for name, dtype in FIELDS.items():
        if name not in arrays:
            raise damaged(f"it has no {name}")
        array = arrays[name]
        if array.dtype != dtype.as_numpy_dtype or array.ndim != (name not in _SCALARS):
            raise damaged(f"{name} has dtype {array.dtype} and shape {list(array.shape)}")
    if version < 1:
        raise damaged(f"format_version is {version}")
    return arrays


def decode(stored: Stored, specs: Sequence[tf.TensorSpec]) -> Contents:
    """Checks `stored` against `specs`, or raises `tf.errors.InvalidArgumentError`."""
    arrays = check_fields(stored)
    count, dropped, step, weight = (arrays.pop(name).item() for name in _SCALARS[1:])
    if count < 0 or dropped < 0 or not 0 <= weight < math.inf or (count == 0 and weight != 0):
        raise damaged(f"it has count {count}, dropped {dropped} and weight {weight}")
    if len(arrays["dtypes"]) != len(specs):
        raise _refusal(
            f"The stored window has {len(arrays['dtypes'])} tensors, but the accumulator holds "
            f"{len(specs)}."
        )
    del arrays["format_version"], arrays["row_weights"]

    def read(name: str, size: int) -> np.ndarray:
        if not 0 <= size <= len(arrays[name]):
            raise damaged(f"{name} is too short")
        piece, arrays[name] = arrays[name][:size], arrays[name][size:]
        return piece

    sums = [_decode_sum(read, label(i, spec), spec, count) for i, spec in enumerate(specs)]
    for name, rest in arrays.items():
        if len(rest):
            raise damaged(f"{name} is too long")
    return Contents(sums, count, dropped, step, weight)


def _decode_sum(
    read: Callable[[str, int], np.ndarray], name: str, spec: tf.TensorSpec, count: int
) -> Sum:
    dtype, rank, kind, num_rows = (
        read(field, 1).item() for field in ("dtypes", "ranks", "kinds", "row_counts")
    )
    if not 0 <= dtype < len(DTYPES) or rank < -1:
        raise damaged(f"tensor {name} has dtype {dtype} and rank {rank}")
    if DTYPES[dtype] != spec.dtype:
        raise _refusal(
            f"Tensor {name} was stored as {DTYPES[dtype].name}, but the accumulator holds "
            f"{spec.dtype.name}."
        )
    shape = spec.shape.as_list()
    dims = read("dims", rank).tolist() if rank >= 0 else shape
    if len(dims) != len(shape) or any(d not in (-1, s) for d, s in zip(dims, shape, strict=True)):
        raise _refusal(
            f"Tensor {name} was stored with shape {dims}, but the accumulator expects {shape}."
        )
    if kind == Kind.NONE and num_rows == 0:
        return None
    if kind == Kind.DENSE and num_rows == 0 and count:
        return read(_sums_field(spec), math.prod(shape)).reshape(shape)
    if kind != Kind.SPARSE or not shape or not count:
        raise damaged(f"tensor {name} cannot have kind {kind} with {num_rows} rows")
    rows = read("rows", num_rows)
    if len(np.unique(rows)) != num_rows or np.any((rows < 0) | (rows >= shape[0])):
        raise damaged(f"a row of tensor {name} is repeated or out of range")
    values = read(_sums_field(spec), num_rows * math.prod(shape[1:]))
    return Rows(rows, values.reshape([num_rows, *shape[1:]]))


def merge(windows: Sequence[Contents]) -> Contents:
    """Adds up the windows of replicas, which count their micro-batches in step."""
    sums = [add(list(parts)) for parts in zip(*(w.sums for w in windows), strict=True)]
    weight = sum(window.total_weight for window in windows)
    return dataclasses.replace(windows[0], sums=sums, total_weight=weight)


def add(parts: list[Sum]) -> Sum:
    dense = [part for part in parts if isinstance(part, np.ndarray)]
    sparse = [part for part in parts if isinstance(part, Rows)]
    if dense:
        total = np.asarray(np.sum(dense, axis=0))
        for part in sparse:
            total[part.indices] += part.values
        return total
    if not sparse:
        return None
    values = np.concatenate([part.values for part in sparse])
    rows, places = np.unique(np.concatenate([p.indices for p in sparse]), return_inverse=True)
    total = np.zeros([len(rows), *values.shape[1:]], values.dtype)
    np.add.at(total, places, values)
    return Rows(rows, total)


def export_eagerly(export: Callable[[], Stored]) -> Stored:
    """Calls `export`, which needs eager execution, from a graph too."""
    if tf.executing_eagerly():
        return export()
    values = tf.py_function(lambda: list(map(export().get, FIELDS)), [], list(FIELDS.values()))
    return dict(zip(FIELDS, values, strict=True))


def load_eagerly(load: Callable[[Stored], None], stored: Stored) -> tf.Operation | None:
    """Calls `load`, which needs eager execution, from a graph too."""
    if tf.executing_eagerly():
        load(stored)
        return None
    return tf.py_function(
        lambda *values: load(dict(zip(stored, values, strict=True))), list(stored.values()), []
    )


def _sums_field(spec: tf.TensorSpec) -> str:
    return "sums64" if sum_dtype(spec.dtype) == tf.float64 else "sums32"


def _refusal(message: str) -> tf.errors.OpError:
    return invalid(f"{message} The live window is unchanged.")


def damaged(what: str) -> tf.errors.OpError:
    return _refusal(f"The stored window is damaged: {what}.")
