"""A window and its update, beside Keras's gradient_accumulation_steps.

python -m benchmarks.updates [--rounds N] [--only NAME] [--no-memory]
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import tf_accum
from benchmarks import measure, workloads
from benchmarks.workloads import WINDOW

SPARSE = "sparse"
TARGETS = {workloads.LORA: 4, workloads.MOBILENET: 4, workloads.RESNET: 2, SPARSE: 20}
KERAS, KERAS_XLA = "Keras", "Keras under XLA"
OURS, PORTABLE, MEASURING = "tf_accum", "tf_accum under XLA", "tf_accum with noise_scale"
CONTENDERS = (KERAS, KERAS_XLA, OURS, PORTABLE, MEASURING)
# Bytes an element: 8 for the first micro-batch and 12 for each middle one. The last reads the
# gradient and the sum, and reads and writes the variable and both moments.
FLOOR_BYTES = 8 + 12 * (WINDOW - 2) + 32


class Workload:
    def __init__(self, name: str) -> None:
        self.sparse = name == SPARSE
        self.shapes = [workloads.TABLE] if self.sparse else workloads.shapes(name)
        if self.sparse:
            gradient = workloads.sparse_gradients(WINDOW)
            self._grads: Callable[[tf.Tensor], list[Any]] = lambda i: [gradient(i)]
        else:
            grads = [tf.random.normal(shape) for shape in self.shapes]
            self._grads = lambda _: grads

    def variables(self) -> list[keras.Variable]:
        return [keras.Variable(tf.ones(shape)) for shape in self.shapes]

    def contender(self, name: str, variables: list[keras.Variable]) -> Callable[[], Any]:
        make = keras.optimizers.SGD if self.sparse else keras.optimizers.AdamW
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


def compare(name: str, rounds: int) -> list[str]:
    workload = Workload(name)
    variables = {contender: workload.variables() for contender in CONTENDERS}
    runs = {
        contender: workload.contender(contender, variables[contender]) for contender in CONTENDERS
    }
    for contender, run in runs.items():
        run()
        found, expected = (variables[each][-1].value for each in (contender, KERAS))
        tf.debugging.assert_near(found, expected, atol=1e-5)
    if not workload.sparse:
        runs["floor"] = workloads.bare_adds(workload.shapes)
    seconds = measure.median_seconds(runs, rounds)
    if not workload.sparse:
        seconds["memory-bandwidth floor"] = seconds.pop("floor") * FLOOR_BYTES / (12 * WINDOW)
    measure.show_times(
        f"{name}, {'SGD' if workload.sparse else 'AdamW'}, window of {WINDOW}", seconds
    )
    fastest = min((KERAS, KERAS_XLA), key=seconds.__getitem__)
    print(f"  over {fastest}: {measure.verdict(seconds[fastest] / seconds[OURS], TARGETS[name])}")
    print(f"  under XLA: {measure.verdict(seconds[KERAS_XLA] / seconds[PORTABLE], 1)}")
    print(
        f"  cost of noise_scale: {seconds[MEASURING] / seconds[OURS] - 1:+.0%} (target: under 10%)"
    )
    return [fastest, OURS]


if __name__ == "__main__":
    measure.time_and_memory("benchmarks.updates", TARGETS, 9, compare, peak_mib)
