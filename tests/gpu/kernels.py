"""Looks up the ops of graphs in TensorFlow's registry of GPU kernels, which needs no GPU."""

import contextlib
import functools

import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import kernels

from tf_accum.internals import copies

needs_the_registry = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels"
)

# What belongs on the host: the text of an assertion, and the disk.
_HOST_ONLY = {"Const(string)", "PyFunc()"}


@contextlib.contextmanager
def graphs_that_run():
    """Gives the set of the graphs that are called meanwhile from eager code."""
    graphs, call = set(), concrete_function.ConcreteFunction._call_flat

    def recording(self, *args, **kwargs):
        if tf.executing_eagerly():
            graphs.add(self.graph)
        return call(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(concrete_function.ConcreteFunction, "_call_flat", recording)
        yield graphs


def without_gpu_kernel(graphs):
    """The ops, also in inner graphs, each with its dtypes; and the name of one such node."""
    assert graphs
    found = {
        _describe(op): op.name for each in graphs for op in ops_in(each) if not _has_kernel(op)
    }
    return {op: name for op, name in found.items() if op not in _HOST_ONLY}


def ops_in(graph):
    for op in graph.get_operations():
        yield op
        for inner in copies.inner_graphs(op):
            if not op.node_def.attr["_XlaMustCompile"].b:  # XLA has kernels of its own.
                yield from ops_in(inner)


@functools.cache
def _kernels(op_type):
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return [k for k in registered if k.device_type in ("GPU", "DEFAULT") and not k.label]


def gpu_kernel_of(op):
    """The registration that a GPU would use, or None."""

    def allows(constraint):
        dtypes = tf.nest.flatten(op.get_attr(constraint.name))
        return all(t.as_datatype_enum in constraint.allowed_values.list.type for t in dtypes)

    fitting = (kernel for kernel in _kernels(op.type) if all(map(allows, kernel.constraint)))
    return max(fitting, key=lambda k: (k.device_type == "GPU", k.priority), default=None)


def _has_kernel(op):
    # test_library.py looks at our own ops, which have GPU kernels only if there was an nvcc.
    return op.type.startswith("TfAccum>") or gpu_kernel_of(op) is not None


def _describe(op):
    names = [attribute.name for attribute in op.op_def.attr if attribute.type == "type"]
    return f"{op.type}({', '.join(op.get_attr(name).name for name in names)})"
