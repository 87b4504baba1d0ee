"""Registers a component, and sees the registry choose it."""

import keras
import tensorflow as tf

import tf_accum


@tf_accum.register
class CountingUpdate(tf_accum.components.GenericUpdate):
    """The generic update, for Lion only, which also counts its calls."""

    def supports(self, spec, normalized_builder_name):
        is_lion = isinstance(spec.options.get("optimizer"), keras.optimizers.Lion)
        return is_lion and super().supports(spec, normalized_builder_name)

    def preferred_to(self, other):
        return True

    def initialize(self, spec, variables, workspace):
        super().initialize(spec, variables, workspace)
        workspace.declare("calls", tf.Variable(0, dtype=tf.int64))

    def evaluate(self, state, inputs, trace=None):
        calls = state.lookup("calls").assign_add(1)
        if trace is not None:
            trace["calls"] = calls
        return super().evaluate(state, inputs, trace)


variable, trace = tf.Variable([1.0, 2.0]), {}
optimizer = tf_accum.AccumulatingOptimizer(keras.optimizers.Lion(), steps=2)
for _ in range(4):
    optimizer.apply([tf.ones([2])], [variable], trace=trace)

print(optimizer.explain())
assert optimizer.components == ("NativeAccumulator", "CountingUpdate")
assert (trace["calls"].numpy(), optimizer.iterations.numpy()) == (4, 2)
