"""Trains, on one device or a local cluster, and reports."""

import argparse
import hashlib
import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_accum
from tf_accum import native
from tf_accum.cli.demo import cluster, comparison
from tf_accum.cli.demo.recipes import Split, Windows
from tf_accum.cli.demo.task import LOSS, Task
from tf_accum.resuming import choice
from tf_accum.resuming.files import Files

Logs = list[dict[str, float]]


def main(options: argparse.Namespace, argv: Sequence[str]) -> None:
    _check(options)
    os.environ.setdefault("NO_GCE_CHECK", "true")
    # The comparison's three models would pass for one that is traced too often.
    tf.get_logger().setLevel("ERROR")
    if options.strategy in ("multiworker", "ps") and options.role != "task":
        _launch(options, argv)
        return
    strategy = _strategy(options.strategy)
    task = Task(options)
    speaks = options.strategy != "multiworker" or strategy.cluster_resolver.task_id == 0
    split = Split(task, options.epochs)
    uses_fit = options.strategy in (None, "mirrored") and not _is_of_trainer(options.checkpoint_dir)
    recipe = split if uses_fit else Windows(task, options.epochs)
    if speaks:
        print(f"{task.name}: {recipe}")
    if isinstance(recipe, Split):
        batch = recipe.batch
        model, logs, accuracy = _fit(task, recipe, strategy, options.checkpoint_dir)
    else:
        batch = recipe.micro_batch * recipe.steps
        model, logs, accuracy = _train(task, recipe, strategy, options.checkpoint_dir)
    if not speaks:
        return
    components = model.optimizer.components
    device = tf.DeviceSpec.from_string(model.weights[0].value.device).device_type
    if device == "CPU" and "NativeAccumulator" in components:
        device += f", {native.instruction_set()}"
    print(f"test accuracy: {accuracy:.2%}")
    print(f"kernels: {' + '.join(components)} ({device})")
    digest = hashlib.sha256(comparison.flat_weights(model).tobytes())
    print(f"weights: sha256 {digest.hexdigest()[:16]}")
    runs = comparison.compare(task, split)
    large = runs[comparison.LARGE]
    print(f"largest weight difference from the large batch, over {len(large.weights)} updates:")
    for name in (comparison.OURS, comparison.BUILT_IN):
        print(f"  {name}: {runs[name].distance(large):.1e}")
    comparison.plot(runs, logs, batch, options.plot)
    print(f"plot: {options.plot}")


def _launch(options: argparse.Namespace, argv: Sequence[str]) -> None:
    if options.role != "launcher":
        is_private = cluster.can_be_private(may_open_ports=options.open_ports_to_anyone)
        Task(options)  # Prepares the data, and fails here if it is going to.
        native.library_path()
        if is_private:
            cluster.run_privately(argv)
            return
    cluster.run(options.strategy, argv)


def _check(options: argparse.Namespace) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("The demo needs matplotlib. Install tf-accum with its `demo` extra.")
    plot = Path(options.plot)
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        raise ValueError(
            f"--plot must be a .png, .svg or .pdf in a folder that exists, not {plot}."
        )


def _strategy(kind: str | None) -> tf.distribute.Strategy:
    if kind == "multiworker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if kind == "ps":
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        return tf.distribute.ParameterServerStrategy(resolver)
    if kind == "mirrored":
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    return tf.distribute.get_strategy()


def _is_of_trainer(checkpoint_dir: str | None) -> bool:
    """Earlier releases' demos wrote such folders, and so does the one on a cluster."""
    stored = None if checkpoint_dir is None else choice.choose(Files(checkpoint_dir), 1)[0]
    return stored is not None and stored.owner == choice.TRAINER


class _Record(keras.callbacks.Callback, tf.train.experimental.PythonState):
    """Each batch's logs. It is trackable, and so a resumed run has those from before too."""

    def __init__(self) -> None:
        super().__init__()
        self.logs: Logs = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.logs.append({**logs, "update": len(self.logs) + 1})

    def serialize(self) -> str:
        return json.dumps(self.logs)

    def deserialize(self, string_value: str) -> None:
        self.logs = json.loads(string_value)
        print(f"resuming after update {len(self.logs)}")


def _fit(
    task: Task, recipe: Split, strategy: tf.distribute.Strategy, checkpoint_dir: str | None
) -> tuple[keras.Model, Logs, float]:
    with strategy.scope():
        model = task.model()
        model.compile(recipe.optimizer(), LOSS, metrics=["accuracy"])
    callbacks: list[Any] = [record := _Record()]
    if checkpoint_dir is not None:
        callbacks.append(tf_accum.BackupAndRestore(checkpoint_dir, 10, delete_checkpoint=False))
    model = tf_accum.accumulate(model, memory_limit=recipe.memory_limit, noise_scale=True)
    x, y = recipe.images, recipe.labels
    first = x[: recipe.batch], y[: recipe.batch]
    print(tf_accum.explain(model, *first))
    print(tf_accum.verify(model, *first))
    model.fit(x, y, batch_size=recipe.batch, epochs=recipe.epochs, callbacks=callbacks, verbose=2)
    results = model.evaluate(task.test_data(), verbose=0, return_dict=True)
    return model, record.logs, results["accuracy"]


def _train(
    task: Task, recipe: Windows, strategy: tf.distribute.Strategy, checkpoint_dir: str | None
) -> tuple[keras.Model, Logs, float]:
    with strategy.scope():
        model, optimizer = task.model(), recipe.optimizer()
    trainer = tf_accum.Trainer(
        model,
        optimizer,
        LOSS,
        recipe.data,
        recipe.steps,
        metrics=["accuracy"],
        eval_dataset=task.test_data(),
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=250,
        noise_scale=True,
        jit_compile=False,
    )
    if trainer.updates:
        print(f"resuming after update {trainer.updates}")
    logs = trainer.train()
    return model, logs, logs[-1]["val_accuracy"]
