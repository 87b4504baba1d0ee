"""What the cluster tests' processes run: `python -m tests.distributed.jobs NAME FOLDER ...`."""

import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from tests import autotuning
from tests.support import mlp, regression, sentences, tagger, weights_of

LOSS = "sparse_categorical_crossentropy"
DATA = sentences(46)
BY_WEIGHT = keras.losses.MeanSquaredError("mean_with_sample_weight")
SIGNED = (*regression(12), np.float32([2, 2, -1, 2, 1, 1, -3, -1, -1, -1, -2, 1]))


def optimizer():
    return keras.optimizers.AdamW(0.02, weight_decay=0.1, global_clipnorm=0.1)


def batches(size=4, rows=slice(None)):
    return tf.data.Dataset.from_tensor_slices(tuple(part[rows] for part in DATA)).batch(size)


def report(folder, model, **facts):
    task = json.loads(os.environ["TF_CONFIG"])["task"]
    facts["weights"] = [weights.tolist() for weights in weights_of(model)]
    Path(folder, f"{task['type']}-{task['index']}.json").write_text(json.dumps(facts))


def trainer_in(strategy, dataset, steps, make=tagger, **options):
    """Repeated ids are added up, as on parameter servers, unless `merge_rows` says otherwise."""
    options.setdefault("merge_rows", True)
    with strategy.scope():
        model, inner = make(), optimizer()
    return tf_accum.Trainer(model, inner, LOSS, dataset, steps, progress=False, **options)


def uneven_shards(folder):
    """Worker 1 has three micro-batches and worker 0 nine. A custom loop follows."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    shards = [slice(0, 36), slice(36, None)]
    trainer = trainer_in(
        strategy,
        lambda context: batches(rows=shards[context.input_pipeline_id]),
        2,
        checkpoint_dir=f"{folder}/run",
        checkpoint_every=3,
        eval_dataset=batches(),
        metrics=["accuracy"],
        noise_scale=True,
    )
    logs = trainer.train()
    keeping = trainer_in(
        strategy,
        lambda context: batches(rows=shards[context.input_pipeline_id]),
        2,
        merge_rows=False,
    )
    keeping.train()

    with strategy.scope():
        variable = tf.Variable(0.0)
        own = tf_accum.AccumulatingOptimizer(keras.optimizers.SGD(1.0), weight_per_update=6)
        own.build([variable])
    index = strategy.cluster_resolver.task_id
    step = tf.function(lambda: strategy.run(lambda: own.apply([4.0 * index], weight=1 + 2 * index)))
    for _ in range(3):
        step()
    graph = step.get_concrete_function().graph
    outside = [op.type for op in graph.get_operations() if "Collective" in op.type]
    report(
        folder,
        trainer.model,
        logs=logs[-1],
        value=float(variable.numpy()),
        outside=outside,
        with_kept_batches=[each.tolist() for each in weights_of(keeping.model)],
    )


def killed_worker(folder, after):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    trainer = trainer_in(strategy, batches(), 4, checkpoint_dir=f"{folder}/run", checkpoint_every=3)
    start, calls = int(trainer.optimizer.num_accumulated()), []

    def die():
        calls.append(None)
        if strategy.cluster_resolver.task_id == 1 and len(calls) == int(after):
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.optimizer.register_micro_batch_hook(die)
    trainer.train()
    report(folder, trainer.model, start=start)


def coordinator_strategy():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    return tf.distribute.ParameterServerStrategy(resolver)


def coordinator(folder, backups="0", epochs="1", pause_at=""):
    """At each update in `pause_at`, waits until the test has made a file of that name."""
    trainer = trainer_in(
        coordinator_strategy(),
        batches().repeat(int(epochs)),
        2 if int(backups) else 4,
        backup_workers=int(backups),
        checkpoint_dir=f"{folder}/run",
        checkpoint_every=1000 if int(backups) else 4,
        eval_dataset=batches(),
        noise_scale=True,
    )
    start = trainer.updates

    def pause():
        if str(trainer.updates) in pause_at.split(","):
            Path(folder, f"paused-{trainer.updates}").touch()
            while not Path(folder, f"go-{trainer.updates}").exists():
                time.sleep(0.05)

    trainer.optimizer.register_update_hook(pause)
    logs = trainer.train()
    devices = sorted({variable.value.device for variable in trainer.model.weights})
    try:
        tf_accum.accumulate(trainer.model, 2)
    except ValueError as error:
        refusal = str(error)
    report(folder, trainer.model, logs=logs[-1], start=start, devices=devices, refusal=refusal)


def strategy_of(kind):
    on_servers = kind == "servers"
    return coordinator_strategy() if on_servers else tf.distribute.MultiWorkerMirroredStrategy()


def sixteen_rows_an_update(kind):
    """The data and `steps`. Servers get the rows as windows of two batches of 8."""
    return (batches(8), 2) if kind == "servers" else (batches(16), None)


def splitting(folder, kind):
    strategy = strategy_of(kind)
    options = {"micro_batch_size": 3, "merge_rows": True, "eval_dataset": batches(16)}
    data, steps = sixteen_rows_an_update(kind)
    trainer = trainer_in(strategy, data, steps, make=gauged_tagger, noise_scale=True, **options)
    logs = trainer.train()[-1]
    report(folder, trainer.model, logs=logs, components=trainer.optimizer.components)


def trimming(folder, kind):
    strategy = strategy_of(kind)
    data, steps = sixteen_rows_an_update(kind)
    options = {"micro_batch_size": "auto", "merge_rows": True, "trim_padding": True}
    trainer = trainer_in(strategy, data, steps, **options)
    trainer.train()
    report(folder, trainer.model, explanation=tf_accum.explain(trainer.model))


def wide_tagger():
    """Its weights take 90 KiB, and one row's hidden layer 1 MiB."""
    layers, embedding = keras.layers, tagger(mask_zero=False).layers[0]
    wide = layers.UpSampling1D(16), layers.Dense(2048, "tanh"), layers.Dense(4)
    narrow = layers.AveragePooling1D(16), layers.Softmax()
    return keras.Sequential([keras.Input([8], dtype="int32"), embedding, *wide, *narrow])


def long_rows(folder, kind):
    """With SGD, because Adam would enlarge the rounding of this model's tiny gradients."""
    with strategy_of(kind).scope():
        model, inner = wide_tagger(), keras.optimizers.SGD(1.0)
    options = {"micro_batch_size": 3, "memory_limit": "1MiB", "progress": False}
    tf_accum.Trainer(model, inner, LOSS, *sixteen_rows_an_update(kind), **options).train()
    report(folder, model, explanation=tf_accum.explain(model))


IMAGES = tuple(np.random.default_rng(0).normal(size=[2, 2, 160, 128, 1]).astype("float32"))


def convolutions():
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Conv2D(width, 3, padding="same") for width in (8, 8, 1)]
    return keras.Sequential([keras.Input([160, 128, 1]), *stack])


def large_images(folder, kind):
    with strategy_of(kind).scope():
        model, inner = convolutions(), keras.optimizers.SGD(0.1)
    data, options = tf.data.Dataset.from_tensor_slices(IMAGES).batch(1), {"memory_limit": "1MiB"}
    tf_accum.Trainer(
        model, inner, "mse", data, 2, micro_batch_size=1, progress=False, **options
    ).train()
    report(folder, model, explanation=tf_accum.explain(model))


def negative_weights(folder, kind):
    """One batch of each window has a negative sum of sample weights."""
    with strategy_of(kind).scope():
        model, inner = mlp(), keras.optimizers.SGD(0.1)
    data = tf.data.Dataset.from_tensor_slices(SIGNED).batch(4)
    with warnings.catch_warnings(record=True) as seen:
        tf_accum.Trainer(model, inner, BY_WEIGHT, data, 2, progress=False).train()
    told = [str(each.message) for each in seen if each.category is tf_accum.InexactWarning]
    report(folder, model, told=told)


def running_out(folder, kind):
    """One worker runs out of memory in the second batch, and again in evaluation."""
    strategy = strategy_of(kind)
    holder = {}

    def hungry(x):
        """Workers of parameter servers run no Python, so this is a real failure to allocate."""
        trainer = holder.get("trainer")
        if trainer is None:
            return x
        is_due = (tf.shape(x)[0] > 4) & (trainer.optimizer.iterations > 0)
        is_due &= kind == "servers" or strategy.cluster_resolver.task_id == 1
        return x + tf.fill([tf.where(is_due, tf.constant(2**44), 1)], tf.zeros([], x.dtype))[0]

    def make():
        trap = tf_accum.row_wise(keras.layers.Lambda(hungry, lambda shape: shape))
        return keras.Sequential([keras.Input([8], dtype="int32"), trap, *tagger().layers])

    options = {"merge_rows": True, "eval_dataset": batches(16), "metrics": ["accuracy"]}
    options["checkpoint_dir"] = f"{folder}/run"
    trainer = holder["trainer"] = trainer_in(strategy, batches(16), None, make=make, **options)
    logs = trainer.train()[-1]
    report(folder, trainer.model, logs=logs, explained=tf_accum.explain(trainer.model))


def gauged_tagger():
    def at_most_three_rows(x):
        with tf.control_dependencies([tf.debugging.assert_less_equal(tf.shape(x)[0], 3)]):
            return tf.identity(x)

    gauge = keras.layers.Lambda(tf_accum.row_wise(at_most_three_rows), lambda shape: shape)
    return keras.Sequential([keras.Input([8], dtype="int32"), gauge, *tagger().layers])


def half_delivered(folder):
    """Plays a worker that is admitted, reaches only one server, and is then retried."""
    trainer = trainer_in(coordinator_strategy(), batches(), 4)
    runner, verdicts = trainer._runner, []
    servers = runner._servers
    (window,) = servers.windows
    device, shard = next(iter(window.window().shards.items()))
    junk = [tf.ones(spec.shape) for spec in window.window().part(window.spec.tensors, device)]
    tf_accum.raw_ops.AccumulatorAdmit(
        handle=servers.gate.handle, local_step=0, gradient_id=1, capacity=4
    )
    shard.add(tf_accum.components.MicroBatch(junk, local_step=0))
    receive = runner._receive

    def recording(timeout):
        news = receive(timeout)
        verdicts.extend([int(news[1][0])] if news else [])
        return news

    runner._receive = recording
    trainer.train()
    report(folder, trainer.model, verdicts=verdicts)


def two_gpus(folder):
    """Tells the strategy what it would have counted on such a worker."""
    strategy = coordinator_strategy()
    strategy.extended._num_gpus_per_worker = 2
    try:
        trainer_in(strategy, batches(), 4).train()
    except ValueError as error:
        report(folder, tagger(), refusal=str(error))


def without_library():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    spec, role, index = resolver.cluster_spec(), resolver.task_type, resolver.task_id
    tf.distribute.Server(spec, job_name=role, task_index=index, protocol="grpc").join()


def large_batches(groups, merges=True):
    """The weights after one plain update on each group of rows."""
    model = tagger(reference=merges)
    model.compile(optimizer(), LOSS)
    for rows in groups:
        model.train_on_batch(*(part[np.array(rows)] for part in DATA))
    return model


if __name__ == "__main__":
    autotuning.switch_off()
    globals()[sys.argv[1]](*sys.argv[2:])
