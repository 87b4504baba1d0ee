"""Turns a nest of tensors into bytes and back, as a SavedModel stores its signatures."""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.saved_model import nested_structure_coder


def to_bytes(nest: Any) -> bytes:
    """Its leaves may be dense, ragged or sparse tensors, Python's scalars, or None."""
    leaves, values = tf.nest.flatten(nest), list[Any]()
    for i, leaf in enumerate(leaves):
        if tf.is_tensor(leaf) or isinstance(leaf, tf.experimental.ExtensionType):
            leaves[i] = tf.type_spec_from_value(leaf)
            values += tf.nest.flatten(leaf, expand_composites=True)
    specs = tf.nest.pack_sequence_as(nest, leaves)
    return nested_structure_coder.encode_structure([specs, values]).SerializeToString()


def from_bytes(data: bytes) -> Any:
    """It runs none of the data as code."""
    specs, values = nested_structure_coder.decode_proto(struct_pb2.StructuredValue.FromString(data))
    remaining = iter(values)

    def filled(spec: Any) -> Any:
        if not isinstance(spec, tf.TypeSpec):
            return spec
        parts = [next(remaining) for _ in tf.nest.flatten(spec, expand_composites=True)]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

    return tf.nest.map_structure(filled, specs)
