"""The private names behind a dataset's steps, and an iterator's stored state."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import dataset_pb2, tensor_pb2
from tensorflow.python.data.ops import batch_op, map_op

from tf_accum.internals import copies

_MAPS = map_op._MapDataset, map_op._ParallelMapDataset
_BATCHES = batch_op._BatchDataset, batch_op._ParallelBatchDataset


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
    for i in range(state.shape[0]):
        content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(state[i]).numpy())
        # It begins with its length, whose last byte is the first below 128.
        start = 1 + next(j for j, byte in enumerate(content.tensor_content) if byte < 128)
        entry = tensor_pb2.VariantTensorDataProto.FromString(content.tensor_content[start:])
        step, *names = entry.metadata.decode(errors="replace").split("@@")
        if step.endswith(f"::{kind}"):
            yield dict(zip(names, _uncompressed(entry.tensors[0]), strict=True))


def _uncompressed(tensor: Any) -> list[Any]:
    parts = dataset_pb2.CompressedElement.FromString(tensor.variant_val[0].metadata)
    dtypes = [tf.as_dtype(part.dtype) for part in parts.component_metadata]
    values = tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(tensor.SerializeToString(), tf.variant),
        output_types=dtypes,
        output_shapes=[None] * len(dtypes),
    )
    return [value.numpy() for value in values]
