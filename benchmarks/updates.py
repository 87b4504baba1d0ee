"""A window and its update, beside Keras's gradient_accumulation_steps.

python -m benchmarks.updates [--rounds N] [--only NAME] [--no-memory] [--xla]

--xla adds the contenders under XLA, which take many minutes to compile.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

import tf_accum
from benchmarks import measure, workloads
from benchmarks.workloads import WINDOW

SPARSE = "sparse"
OPTIMIZERS = {
    "AdamW": keras.optimizers.AdamW,
    "SGD": keras.optimizers.SGD,
    "RMSprop": keras.optimizers.RMSprop,
    "Lion": keras.optimizers.Lion,
    "AdamW with EMA": functools.partial(keras.optimizers.AdamW, use_ema=True),
}
KERAS, KERAS_XLA = "Keras", "Keras under XLA"
OURS, PORTABLE, MEASURING = "tf_accum", "tf_accum under XLA", "tf_accum with noise_scale"
# Bytes an element: 8 for the first micro-batch and 12 for each middle one. The last reads the
# gradient and the sum, and reads and writes the variable and both moments.
FLOOR_BYTES = 8 + 12 * (WINDOW - 2) + 32


class Case(NamedTuple):
    """`target` is the speed-up over Keras in a graph, or with `beside_xla` over its faster form."""

    shapes: str
    optimizer: str
    target: float
    beside_xla: bool = False
    contenders: tuple[str, ...] = (KERAS, OURS, MEASURING)


CASES = {
    workloads.LORA: Case(workloads.LORA, "AdamW", 4),
    workloads.MOBILENET: Case(workloads.MOBILENET, "AdamW", 4),
    workloads.RESNET: Case(workloads.RESNET, "AdamW", 2, beside_xla=True),
    SPARSE: Case(SPARSE, "SGD", 20, beside_xla=True),
    **{
        optimizer: Case(workloads.RESNET, optimizer, 2, contenders=(KERAS, OURS))
        for optimizer in ("RMSprop", "Lion", "AdamW with EMA")
    },
}


class Workload:
    def __init__(self, name: str) -> None:
        self.case = CASES[name]
        self.sparse = self.case.shapes == SPARSE
        self.shapes = [workloads.TABLE] if self.sparse else workloads.shapes(self.case.shapes)
        if self.sparse:
            gradient = workloads.sparse_gradients(WINDOW)
            self._grads: Callable[[tf.Tensor], list[Any]] = lambda i: [gradient(i)]
        else:
            grads = [tf.random.normal(shape) for shape in self.shapes]
            self._grads = lambda _: grads

    def variables(self) -> list[keras.Variable]:
        return [keras.Variable(tf.ones(shape)) for shape in self.shapes]

    def contender(self, name: str, variables: list[keras.Variable]) -> Callable[[], Any]:
        make = OPTIMIZERS[self.case.optimizer]
        if name in (KERAS, KERAS_XLA):
            optimizer = make(gradient_accumulation_steps=WINDOW)
        else:
            optimizer = tf_accum.AccumulatingOptimizer(
                make(), WINDOW, noise_scale=name == MEASURING
            )
        optimizer.build(variables)
        return measure.window(
            WINDOW,
            lambda i: optimizer.apply(self._grads(i), variables),
            xla=name in (KERAS_XLA, PORTABLE),
            state=optimizer,
        )


def peak_mib(workload_name: str, name: str) -> float:
    """The peak that the optimizer adds to the process, once it has compiled."""
    workload = Workload(workload_name)
    variables = workload.variables()
    before = measure.resident_mib()
    run = workload.contender(name, variables)
    run()
    return measure.peak_mib_during(run) - before


def compare(name: str, rounds: int, xla: bool) -> list[str]:
    workload = Workload(name)
    case = workload.case
    contenders = [*case.contenders, *([KERAS_XLA, PORTABLE] if xla else [])]
    variables = {contender: workload.variables() for contender in contenders}
    runs = {contender: workload.contender(contender, own) for contender, own in variables.items()}
    for contender, run in runs.items():
        run()
        found, expected = (variables[each][-1].value for each in (contender, KERAS))
        tf.debugging.assert_near(found, expected, atol=1e-5)
    if case.optimizer == "AdamW":
        runs["floor"] = workloads.bare_adds(workload.shapes)
    seconds = measure.median_seconds(runs, rounds)
    if "floor" in seconds:
        seconds["memory-bandwidth floor"] = seconds.pop("floor") * FLOOR_BYTES / (12 * WINDOW)
    measure.show_times(f"{case.shapes}, {case.optimizer}, window of {WINDOW}", seconds)
    peer = min((KERAS, KERAS_XLA), key=seconds.__getitem__) if xla and case.beside_xla else KERAS
    print(f"  over {peer}: {measure.verdict(seconds[peer] / seconds[OURS], case.target)}")
    if xla:
        print(f"  under XLA: {measure.verdict(seconds[KERAS_XLA] / seconds[PORTABLE], 1)}")
    if MEASURING in seconds:
        cost = seconds[MEASURING] / seconds[OURS] - 1
        print(f"  cost of noise_scale: {cost:+.0%} (target: under 10%)")
    return [peer, OURS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--xla", action="store_true", help="add the contenders under XLA")
    comparing = functools.partial(compare, xla=parser.parse_known_args()[0].xla)
    measure.time_and_memory("benchmarks.updates", CASES, 9, comparing, peak_mib, [parser])
