"""Finds where a loop would wait for a GPU, from the registry of kernels. It needs no GPU.

An op that reads an argument in host memory cannot start until that has been copied from the
device, and the copy comes after all the work that is queued there. Here CPU:0 is the host, and any
other device, or none, stands for the GPU. The batch is on the host.
"""

import tensorflow as tf

from tests.gpu.kernels import gpu_kernel_of
from tf_accum.internals import copies

_LOOPS = ("While", "StatelessWhile")
_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
# The arguments of our own ops that are not in host memory. test_library.py checks this.
ON_DEVICE = {"values", "squared_norm", "sums32", "sums64"}


def waits_in_loops(graphs):
    """For each outermost loop, the tensors that one turn copies to the host, and who reads each."""
    loops = [op for graph in graphs for op in graph.get_operations() if op.type in _LOOPS]
    return [sorted(_Frame(loop.graph).waits_within(loop).values()) for loop in loops]


def _is_host(device):
    return device.endswith("CPU:0")


def _is_xla(op):
    return bool(copies.inner_graphs(op)) and copies.must_compile(op)


def _is_always_on_host(tensor):
    return tensor.dtype in (tf.string, tf.resource)


class _Frame:
    """One graph, and for an inner one the op that runs it. TensorFlow inlines them all."""

    def __init__(self, graph, caller=None, outer=None):
        self._graph, self._caller, self._outer = graph, caller, outer
        if caller is None:
            given = [None] * (len(graph.inputs) - len(graph.captures)) + graph.external_captures
        else:
            given = caller.inputs[caller.type in _BRANCHES :]
        self._given = {own.ref(): x for own, x in zip(graph.inputs, given, strict=True)}

    def waits_within(self, op):
        found = {}
        for graph in copies.inner_graphs(op):
            found |= _Frame(graph, op, self).waits()
        return found

    def waits(self):
        found = {}

        def read(tensor, reader):
            if not self.is_in_host_memory(tensor):
                made = self._origin(tensor)
                found.setdefault(made.ref(), f"{made.op.type}({made.dtype.name}) -> {reader}")

        for op in self._graph.get_operations():
            for place, tensor in enumerate(op.inputs):
                if self._reads_on_host(op, place):
                    read(tensor, op.type)
            if not _is_xla(op):
                found |= self.waits_within(op)
        if self._caller.type in _LOOPS:
            if self._graph is copies.inner_graphs(self._caller)[0]:
                read(self._graph.outputs[0], "LoopCond")
            else:
                for own, result in zip(self._graph.inputs, self._graph.outputs, strict=True):
                    if self.is_in_host_memory(own):
                        read(result, "NextIteration")
        return found

    def _origin(self, tensor):
        """Follows an argument to the op that has made it."""
        if self._only_returns(tensor):
            return self._origin(tensor.op.inputs[0])
        if self._outer and tensor.ref() in self._given:
            return self._outer._origin(self._given[tensor.ref()])
        return tensor

    def _only_returns(self, tensor):
        return tensor.op.type == "Identity" and any(tensor is x for x in self._graph.outputs)

    def _is_pinned(self, tensor):
        """Whether it is known to be on the host before the placer runs."""
        if tensor.ref() not in self._given:
            return _is_host(tensor.op.device)
        given = self._given[tensor.ref()]
        if self._outer:
            return self._outer._is_pinned(given)
        return given is None or _is_host(given.device)

    def _runs_on_host(self, op):
        if op.type == "Placeholder":
            return self._is_pinned(op.outputs[0])
        if handles := [each for each in op.inputs if each.dtype == tf.resource]:
            return self._is_pinned(handles[0])
        if names := op.node_def.attr["_class"].list.s:
            leader = self._graph.get_operation_by_name(names[0].decode().removeprefix("loc:@"))
            return self._runs_on_host(leader)
        if op.type == "Const" and not op.device:  # The placer puts it with those that use it.
            users = op.outputs[0].consumers()
            if users and all(not copies.inner_graphs(x) and self._runs_on_host(x) for x in users):
                return True
        return _is_host(op.device) or not (_is_ours(op) or gpu_kernel_of(op))

    def _reads_on_host(self, op, place):
        tensor = op.inputs[place]
        if _is_xla(op):  # An int32 may be a shape, which XLA needs as a constant.
            return tensor.dtype == tf.int32
        if copies.inner_graphs(op):
            return place == 0 if op.type in _BRANCHES else op.type in _LOOPS and _is_int32(tensor)
        return self._runs_on_host(op) or _host_memory(op, op.op_def.input_arg)[place]

    def is_in_host_memory(self, tensor):
        op = tensor.op
        if _is_always_on_host(tensor):
            return True
        if tensor.ref() in self._given:
            # The switches and merges of a loop go where its input was asked to be, if anywhere.
            if self._outer and self._caller.type not in _LOOPS:
                return self._outer.is_in_host_memory(self._given[tensor.ref()])
            return _is_int32(tensor) or self._is_pinned(tensor)
        if _is_xla(op):
            return False
        if op.type in _LOOPS + _BRANCHES:
            return _is_int32(tensor)
        if inner := copies.inner_graphs(op):
            frame, result = _Frame(inner[0], op, self), inner[0].outputs[tensor.value_index]
            return frame.is_in_host_memory(result)
        if self._only_returns(tensor):
            return self.is_in_host_memory(op.inputs[0])
        return self._runs_on_host(op) or _host_memory(op, op.op_def.output_arg)[tensor.value_index]


def _is_int32(tensor):
    """TensorFlow hands these on in host memory."""
    return tensor.dtype == tf.int32


def _is_ours(op):
    return op.type.startswith("TfAccum>")


def _host_memory(op, arguments):
    """For each tensor of those arguments, whether the op's GPU kernel has it in host memory."""
    found = []
    for each in arguments:
        count = op.get_attr(each.number_attr) if each.number_attr else 1
        count = len(op.get_attr(each.type_list_attr)) if each.type_list_attr else count
        if _is_ours(op):
            found += [each.name not in ON_DEVICE] * count
        else:
            found += [each.name in gpu_kernel_of(op).host_memory_arg] * count
    return found
