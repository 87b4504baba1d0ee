"""The private names behind a dataset's steps, and an iterator's stored state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import dataset_pb2, tensor_pb2
from tensorflow.python.data.ops import batch_op, cache_op, map_op, prefetch_op

from tf_accum.devices import HOST
from tf_accum.internals import copies

_MAPS = map_op._MapDataset, map_op._ParallelMapDataset
_BATCHES = batch_op._BatchDataset, batch_op._ParallelBatchDataset


def steps_of(dataset: Any) -> Iterator[Any]:
    """The dataset, and all that it is made from outside functions."""
    waiting, seen = [dataset], set[int]()
    while waiting:
        if id(step := waiting.pop()) not in seen:
            seen.add(id(step))
            waiting += step._inputs()
            yield step


def seeds(dataset: Any) -> Iterator[tuple[str, list[int | None]]]:
    """The name and the two seeds of each random step or op. One that is computed is None."""

    def known(seed: Any) -> int | None:
        return None if (value := tf.get_static_value(seed)) is None else int(value)

    for step in steps_of(dataset):
        if is_random(step):
            yield _step_name(type(step).__name__), [known(step._seed), known(step._seed2)]
        for op in _ops_of(step):
            inputs = dict(zip((each.name for each in op.op_def.input_arg), op.inputs, strict=False))
            if "seed2" in inputs:
                yield _step_name(op.type), [known(inputs["seed"]), known(inputs["seed2"])]
            elif op.type.startswith(("Random", "Truncated")) and "seed2" in op.node_def.attr:
                yield op.type, [op.get_attr("seed"), op.get_attr("seed2")]


def _ops_of(step: Any) -> Iterator[tf.Operation]:
    graphs = [wrapper.function.graph for wrapper in step._functions()]
    return copies.ops_within(op for graph in graphs for op in graph.get_operations())


def runs_python(dataset: Any) -> bool:
    return any("PyFunc" in op.type for step in steps_of(dataset) for op in _ops_of(step))


def _step_name(kind: str) -> str:
    return kind.strip("_").partition("Dataset")[0].lower()


def is_random(step: Any) -> bool:
    return hasattr(step, "_seed2")


def written_handles(dataset: Any) -> set[int]:
    """The ids of the resources that it gives to functions which assign to a variable."""
    found: set[int] = set()
    for function in (each.function for step in steps_of(dataset) for each in step._functions()):
        ops = copies.ops_within(function.graph.get_operations())
        if any(op.type.startswith("Assign") for op in ops):
            found.update(map(id, function.captured_inputs))
    return found


def has_cache(dataset: Any) -> bool:
    return any(isinstance(step, cache_op.CacheDataset) for step in steps_of(dataset))


def without_read_ahead(dataset: Any) -> Any:
    """Leaves out a `prefetch` and all steps after it, and keeps tf.data from adding one."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    prefetches = (x for x in steps_of(dataset) if isinstance(x, prefetch_op._PrefetchDataset))
    return next((x._input_dataset for x in prefetches), dataset).with_options(options)


def parts_of_distributed(data: Any) -> tuple[Any, Any]:
    """The dataset as it was given, and the one whose batches go to this process's replicas."""
    if hasattr(data, "_cloned_datasets"):
        return data._original_dataset, data._cloned_datasets[0]
    return data._datasets[0], data._datasets[0]


def state_of(iterator: Any) -> tf.Tensor:
    """A vector of variants, one or more for each step."""
    with tf.device(HOST):
        return iterator._serialize_to_tensors()["_STATE"]


def seed_count(iterator: Any) -> int | None:
    """The number of seeds that the last step of its dataset has given out, if it stores that."""
    with tf.device(HOST):
        found = _find_count(state_of(iterator))
        return None if found is None else int(_uncompressed(found.entry.tensors[0])[found.field])


def set_seed_count(iterator: Any, count: int) -> None:
    """No op sets it, but restoring does. So this restores the iterator's own state, edited."""
    with tf.device(HOST):
        found = _find_count(state := state_of(iterator))
        assert found is not None
        values = _uncompressed(found.entry.tensors[0])
        values[found.field] = np.int64(count)
        del found.entry.tensors[:]
        found.entry.tensors.extend(map(tf.make_tensor_proto, values))
        edited = tensor_pb2.TensorProto(
            dtype=tf.variant.as_datatype_enum, variant_val=[found.entry]
        )
        own = tf.io.parse_tensor(edited.SerializeToString(), tf.variant)
        state = tf.dynamic_stitch([tf.range(state.shape[0]), found.place], [state, own])
        iterator._restore_from_tensors({"_STATE": state})


class _Field(NamedTuple):
    place: int
    entry: Any
    field: int


def _find_count(state: tf.Tensor) -> _Field | None:
    for index, (entry, _, names) in enumerate(_entries(state)):
        for field, name in enumerate(names):
            if name.endswith("epoch_num_random_samples"):
                return _Field(index, entry, field)
    return None


def batch_sizes(dataset: Any) -> Iterator[tuple[int, bool]]:
    """Each `batch` step's size, outermost first, and whether it directly follows a `map`."""
    if isinstance(dataset, _BATCHES):
        yield int(dataset._batch_size), isinstance(dataset._input_dataset, _MAPS)
    for earlier in dataset._inputs():
        yield from batch_sizes(earlier)
    for wrapper in dataset._functions():
        yield from ((size, True) for size in _sizes_after_maps(wrapper.function.graph))


def _sizes_after_maps(graph: tf.Graph) -> Iterator[int]:
    """Those within a function, such as the one of `interleave`."""
    for op in graph.get_operations():
        if "BatchDataset" in op.type and "MapDataset" in op.inputs[0].op.type:
            yield from map(int, filter(None, [tf.get_static_value(op.inputs[1])]))
        for inner in copies.inner_graphs(op):
            yield from _sizes_after_maps(inner)


def stored_steps(state: tf.Tensor, kind: str) -> Iterator[dict[str, Any]]:
    """The values by name that each step of that kind, such as "MapAndBatch", has stored.

    Args:
        state: An iterator's, as a checkpoint holds it: a vector of variants.
    """
    for entry, step, names in _entries(state):
        if step.endswith(f"::{kind}"):
            yield dict(zip(names, _uncompressed(entry.tensors[0]), strict=True))


def _entries(state: tf.Tensor) -> Iterator[tuple[Any, str, list[str]]]:
    """Each one's message, the name of its step, and the names of its values."""
    for i in range(state.shape[0]):
        content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(state[i]).numpy())
        # It begins with its length, whose last byte is the first below 128.
        start = 1 + next(j for j, byte in enumerate(content.tensor_content) if byte < 128)
        entry = tensor_pb2.VariantTensorDataProto.FromString(content.tensor_content[start:])
        step, *names = entry.metadata.decode(errors="replace").split("@@")
        yield entry, step, names


def _uncompressed(tensor: Any) -> list[Any]:
    parts = dataset_pb2.CompressedElement.FromString(tensor.variant_val[0].metadata)
    dtypes = [tf.as_dtype(part.dtype) for part in parts.component_metadata]
    values = tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(tensor.SerializeToString(), tf.variant),
        output_types=dtypes,
        output_shapes=[None] * len(dtypes),
    )
    return [value.numpy() for value in values]
