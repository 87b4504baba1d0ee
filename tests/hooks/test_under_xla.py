"""A hook that needs Python either runs outside XLA, or is named in an error."""

import numpy as np
import pytest
import tensorflow as tf

import tf_accum
from tf_accum.saved_tensors import saved_tensors_hooks

X = tf.constant([1.0, 2.0])
CALLS_OUT = {
    "py_function": lambda x: tf.py_function(np.asarray, [x], x.dtype),
    "numpy_function": lambda x: tf.numpy_function(np.asarray, [x], x.dtype),
    "in a branch": lambda x: tf.cond(
        tf.reduce_sum(x) > 0, lambda: CALLS_OUT["py_function"](x), lambda: x
    ),
    "print": tf.print,
    "numpy()": lambda x: x.numpy(),
    "asarray": np.asarray,
}


@pytest.mark.parametrize("call_out", CALLS_OUT.values(), ids=CALLS_OUT)
@pytest.mark.parametrize("kind", ["tensor", "micro-batch", "update", "pack", "unpack"])
def test_in_a_compiled_loop_the_hook_is_named(kind, call_out):
    variable, count = tf.Variable(X), tf.Variable(0.0)
    accumulator, block = tf_accum.GradientAccumulator([variable]), tf.square

    def the_hook(x=None):
        call_out(count.assign_add(1.0) + 1 if x is None else x)
        return x

    if kind == "tensor":
        accumulator.register_hook(variable, the_hook)
    elif kind == "micro-batch":
        accumulator.register_micro_batch_hook(the_hook)
    elif kind == "update":
        accumulator.register_update_hook(the_hook)
    else:
        pair = {"pack": tf.identity, "unpack": tf.identity, kind: the_hook}
        block = saved_tensors_hooks(**pair)(block)

    @tf.function(jit_compile=True, autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = block(2 * variable)
        accumulator.apply_grads([tape.gradient(loss, variable)])
        return accumulator.take_grads()

    with pytest.raises(RuntimeError, match=r"ook \S*the_hook .*turn jit_compile off"):
        step()


def test_a_void_hook_that_only_reads_variables_is_named():
    variable, seen = tf.Variable(X), []
    accumulator, read = tf_accum.GradientAccumulator([variable]), tf.function(lambda: variable + 1)
    accumulator.register_micro_batch_hook(lambda: seen.append(read()))
    with pytest.raises(RuntimeError, match="<lambda> changes no variable"):
        tf.function(lambda: accumulator.apply_grads([X]), jit_compile=True)()


def test_a_hooks_own_error_stays_as_it_is():
    variable = tf.Variable(X)
    accumulator = tf_accum.GradientAccumulator([variable])
    accumulator.register_hook(variable, lambda grad: int("many"))
    with pytest.raises(ValueError, match="many"):
        tf.function(lambda: accumulator.apply_grads([X]), jit_compile=True, autograph=False)()


def test_a_steps_function_that_calls_python_is_named():
    variable = tf.Variable(X)
    optimizer = tf_accum.AccumulatingOptimizer(
        "sgd", lambda n: tf.py_function(lambda _: 2, [n], tf.int64)
    )
    with pytest.raises(TypeError, match="steps must be a function that works on a tensor"):
        tf.function(lambda: optimizer.apply([X], [variable]), jit_compile=True)()
