"""Reads what TensorFlow has put on each device. CPU:0 is the host, and CPU:1 plays a GPU."""

import contextlib

import tensorflow as tf
from tensorflow.python.eager import context

HOST, DEVICE = "CPU:0", "CPU:1"
_HANDING_ON = ("Identity", "Switch", "Merge", "Enter", "Exit")


class Partitions:
    """The graphs that have run, once they were inlined, placed and optimized.

    Attributes:
        steps: For each that has a loop, its nodes by their names.
    """

    def __init__(self):
        self.steps = []

    def devices_of(self, word):
        """Those of the ops whose types have this word in them."""
        return {x.device[-5:] for step in self.steps for x in step.values() if word in x.op}

    def sent_whole(self, source=HOST):
        """The places of the arguments that are copied from there to another device."""
        assert self.steps
        return {
            origin.attr["index"].i
            for step in self.steps
            for node in step.values()
            if node.op == "_Send" and node.device.endswith(source)
            for origin in [_origin(step, node)]
            if origin.op == "_Arg"
        }


def _origin(step, node):
    """The op that has made the tensor which is a node's first input."""
    node = step[node.input[0].split(":")[0]]
    return _origin(step, node) if node.op in _HANDING_ON else node


@contextlib.contextmanager
def partitions_that_run():
    """Gives `Partitions`, which are filled in at the end."""
    found = Partitions()
    context.enable_run_metadata()
    try:
        # TensorFlow may still hold the graphs of earlier functions, and hands them to the next.
        tf.function(lambda: tf.constant(0), autograph=False)()
        context.export_run_metadata()
        yield found
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    steps = [{x.name: x for part in each.partition_graphs for x in part.node} for each in functions]
    found.steps = [step for step in steps if any(x.op == "LoopCond" for x in step.values())]
