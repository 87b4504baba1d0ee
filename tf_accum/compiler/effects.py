"""What an op does beside computing its outputs."""

import enum

import tensorflow as tf

from tf_accum.internals import copies

_READING = frozenset(
    [
        "LookupTableFindV2",
        "LookupTableSizeV2",
        "ReadVariableOp",
        "ResourceGather",
        "ResourceGatherNd",
        "VarIsInitializedOp",
        "VariableShape",
    ]
)

# The name scope of writes that need no undoing when a step is run again.
UNKEPT = "tf_accum_unkept"


class Effect(enum.IntEnum):
    """Each needs at least the care of those before it."""

    NONE = 0
    READS = 1
    CHECKS = 2
    CALLS_OUT = 3
    SCATTERS = 4
    DRAWS = 5
    ASSIGNS = 6


def effect_of(op: tf.Operation) -> Effect:
    if not copies.is_stateful(op) or op.type.startswith("CheckNumerics"):
        return Effect.NONE
    if inner := copies.inner_graphs(op):
        found = (effect_of(each) for graph in inner for each in graph.get_operations())
        return max(found, default=Effect.NONE)
    if op.type in _READING:
        return Effect.READS
    if op.type == "Assert":
        return Effect.CHECKS
    if op.type.startswith("ResourceScatter"):
        return Effect.SCATTERS
    if any(each.dtype == tf.resource for each in op.inputs):
        return Effect.ASSIGNS
    is_seeded = any(each.name == "seed2" for each in op.op_def.attr)
    # cuDNN's recurrent op has seeds for a dropout that Keras leaves at 0.
    return Effect.DRAWS if is_seeded and not op.type.startswith("Cudnn") else Effect.CALLS_OUT
