"""Names a user's function that XLA could not compile, where XLA would name only an op."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_accum.internals import copies, graphs

_CALLS_THE_HOST = re.compile(r"(Eager)?PyFunc(Stateless)?|PrintV2|Write\w*Summary")
# What Python, NumPy and TensorFlow say when they are given a tensor that has no value yet.
_WANTS_A_VALUE = re.compile(r"symbolic|numpy\(\)|'numpy'", re.IGNORECASE)


def name_of(fn: Any) -> str:
    return getattr(fn, "__qualname__", None) or repr(fn)


def refusal(culprit: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{culprit} {reason}, but XLA cannot call Python or the host. Have it compute with "
        "TensorFlow ops and keep its results in variables, or turn jit_compile off."
    )


@contextlib.contextmanager
def checking(culprit: str) -> Iterator[list[tf.Operation]]:
    """Under XLA, raises RuntimeError if the code that runs meanwhile needs Python at each step.

    The list that it gives then has the ops which that code made, with those of inner graphs.
    """
    made: list[tf.Operation] = []
    if not graphs.under_xla():
        yield made
        return
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations())
    try:
        yield made
    except Exception as error:
        if _WANTS_A_VALUE.search(str(error)):
            raise refusal(culprit, "reads a tensor's value") from error
        raise
    made += copies.ops_within(graph.get_operations()[before:])
    for op in made:
        if _CALLS_THE_HOST.fullmatch(op.type):
            raise refusal(culprit, f"uses the op {op.type}")
