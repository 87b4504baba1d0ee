"""`fit` on workers: `python -m tests.distributed.fit_jobs NAME FOLDER ...`.

Each case takes a `Rig`. Those in `EXACT` run unchanged as their own references, on one device.
"""

import os
import pickle
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_accum
from tests import autotuning
from tests.gpu.kernels import graphs_that_run
from tests.split import coupled, test_generated_steps
from tests.support import fit, mlp, regression, sentences, tagger, weights_of
from tf_accum.distribute import peers
from tf_accum.internals import copies, graphs

# In batches of 16, the last has one row, and so leaves a worker with none.
X, Y = regression(33)
VALIDATION = regression(21, seed=1)


class Rig:
    """Without a `strategy` it makes plain models, under the strategy `plain` if there is one."""

    def __init__(self, folder, strategy=None, plain=None):
        self.folder, self.strategy, self.is_plain = Path(folder), strategy, strategy is None
        self.index = strategy.cluster_resolver.task_id if strategy else 0
        self._scope = (strategy or plain or tf.distribute.get_strategy()).scope

    def model(self, make=mlp, loss="mse", compiling=None, clip=1.0, **options):
        with self._scope():
            model = make()
            optimizer = keras.optimizers.SGD(0.1, momentum=0.5, global_clipnorm=clip)
            model.compile(optimizer, loss, **(compiling or {}))
        return model if self.is_plain else tf_accum.accumulate(model, **options)


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches = []

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(dict(logs))


def trained(model, *data, callbacks=(), **options):
    recorder = Recorder()
    options = {"verbose": 0, "shuffle": False, "epochs": 2, **options}
    history = model.fit(*data, callbacks=[recorder, *callbacks], **options).history
    return {"weights": weights_of(model), "history": history, "batches": recorder.batches}


def dataset(size=16):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)


def outcome(call):
    """The messages of the call's error and warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call()
        except (ValueError, TypeError, RuntimeError, tf.errors.InvalidArgumentError) as error:
            return str(error)
    return " ".join(str(each.message) for each in caught)


def arrays(rig):
    # No mean of the workers' own results gives this metric.
    compiling = {"weighted_metrics": ["root_mean_squared_error"]}
    model = rig.model(compiling=compiling, micro_batch_size=3)
    weights = np.linspace(0, 2, 33, dtype="float32")
    found = trained(model, X, Y, sample_weight=weights, batch_size=16, validation_data=VALIDATION)
    return found | {
        "evaluate": model.evaluate(X, Y, batch_size=7, verbose=0),
        "predict": model.predict(X, batch_size=16, verbose=0),
        "train_on_batch": model.train_on_batch(X[:7], Y[:7], weights[:7]),
        "test_on_batch": model.test_on_batch(X[:7], Y[:7]),
        "predict_on_batch": model.predict_on_batch(X[:7]),
    }


def automatic(rig):
    model = rig.model()
    found = trained(model, X, Y, batch_size=16, validation_split=0.2)
    return found | {"predict": model.predict(dataset().map(lambda x, _: x), verbose=0)}


def long_rows(rig):
    """The second batch leaves one worker no row."""

    def make():
        keras.utils.set_random_seed(0)
        wide = keras.layers.RepeatVector(1024), keras.layers.Dense(512, "tanh")
        pooled = keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(Y.shape[1])
        return keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(4), *wide, *pooled])

    model = rig.model(make, memory_limit="2MiB")
    found = trained(model, X[:5], Y[:5], batch_size=4, epochs=1)
    assert rig.is_plain or "Tiled" in tf_accum.explain(model)
    return found


def large_images(rig):
    """Likewise."""

    def make():
        keras.utils.set_random_seed(0)
        stack = [keras.layers.Conv2D(8, 3, activation="tanh") for _ in range(2)]
        last = keras.layers.Conv2DTranspose(1, 5)
        return keras.Sequential([keras.Input([160, 128, 1]), *stack, last])

    model = rig.model(make, memory_limit="1MiB")
    images = np.random.default_rng(0).normal(size=[2, 3, 160, 128, 1]).astype("float32")
    found = trained(model, *images, batch_size=2, epochs=1)
    assert rig.is_plain or "Tiled with halos" in tf_accum.explain(model)
    return found


def trained_while_running_out(rig, is_due, explained):
    """A layer asks for too much memory whenever `is_due(rows, iterations)` holds."""
    built = []

    def hungry(x):
        if not built:
            return x
        fails = is_due(tf.shape(x)[0], built[0].optimizer.iterations)
        size = tf.where(fails, tf.constant(2**44), 1)
        return x + tf.fill([size], 0.0)[0]

    def make():
        trap = tf_accum.row_wise(keras.layers.Lambda(hungry, lambda shape: shape))
        return keras.Sequential([keras.Input([3]), trap, *mlp().layers])

    built.append(rig.model(make))
    found = trained(built[0], dataset().take(2))
    assert rig.is_plain or explained in tf_accum.explain(built[0])
    return found


def running_out(rig):
    """One worker runs out of memory in the second batch."""

    def is_due(rows, iterations):
        return (rows > 4) & (iterations > 0) & (rig.index == 1)

    return trained_while_running_out(rig, is_due, "8 rows ran out of memory")


def running_out_again(rig):
    """The workers run out in turns, so one graph is cancelled and runs again."""

    def is_due(rows, turn):
        most = tf.gather([16, 4, 2, 1], tf.minimum(turn, 3))
        return (rows > most) & (tf.cast(turn, tf.int32) % 2 == rig.index) & (not rig.is_plain)

    return trained_while_running_out(rig, is_due, "2 rows ran out of memory")


def class_weights(rig):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    compiling = {"metrics": ["accuracy"], "steps_per_execution": 2}
    model = rig.model(loss=loss, compiling=compiling, micro_batch_size=3)
    data = dataset().map(lambda x, y: (x, tf.cast(y[:, 0] > 0, tf.int32)))
    return trained(model, data, class_weight={0: 0.3, 1: 2.0}, validation_data=data)


def masks(rig):
    def make():
        return tagger(rig.is_plain)

    model = rig.model(make, "sparse_categorical_crossentropy", micro_batch_size=3, merge_rows=True)
    return trained(model, *sentences(37), batch_size=16)


def leftovers(rig):
    """Of each epoch's nine batches, the last is a window by itself."""
    found = trained(rig.model(steps=4), dataset(16 if rig.is_plain else 4), validation_data=(X, Y))
    return {"weights": found["weights"], "val_loss": found["history"]["val_loss"]}


def generator(rig):
    batches = ((X[i : i + 5], Y[i : i + 5]) for i in range(0, 33, 5))
    return trained(
        rig.model(compiling={"run_eagerly": True}, micro_batch_size=2), batches, epochs=1
    )


def files(rig):
    """TensorFlow would give each worker one file."""
    names = [str(rig.folder / f"{rig.index}-{i}.txt") for i in range(2)]
    for name, part in zip(names, np.split(np.arange(33), [25]), strict=True):
        np.savetxt(name, part, "%d")
    numbers = tf.data.TextLineDataset(names).map(lambda line: tf.strings.to_number(line, tf.int32))
    data = numbers.map(lambda i: (tf.gather(X, i), tf.gather(Y, i))).batch(16)
    return trained(rig.model(micro_batch_size=3), data)


def distributed(rig):
    data = dataset() if rig.is_plain else rig.strategy.experimental_distribute_dataset(dataset())
    return trained(rig.model(micro_batch_size=3), data, validation_data=data)


def uneven_shards(rig):
    """Worker 0 has 24 rows and worker 1 nine, so their datasets differ in length."""
    own = [slice(0, 24), slice(24, None)][rig.index]
    if rig.is_plain:
        order = [np.r_[0:8, 24:32], np.r_[8:16, 32], np.r_[16:24]]
        data = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(order))
        data = data.map(lambda i: (tf.gather(X, i), tf.gather(Y, i)))
    else:
        data = rig.strategy.distribute_datasets_from_function(
            lambda context: tf.data.Dataset.from_tensor_slices((X[own], Y[own])).batch(
                context.get_per_replica_batch_size(16)
            )
        )
    return data


def shards(rig):
    return trained(rig.model(micro_batch_size=3), uneven_shards(rig))


def sharding_off(rig):
    if rig.is_plain:
        return shards(rig)
    own, options = [slice(0, 24), slice(24, None)][rig.index], tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    data = tf.data.Dataset.from_tensor_slices((X[own], Y[own])).batch(16).with_options(options)
    return trained(rig.model(micro_batch_size=3), data)


def other_orders(rig):
    """The chief's order is the reference."""
    data = dataset(1).unbatch().shuffle(33, seed=rig.index).batch(16)
    model, found = rig.model(micro_batch_size=3), {}
    said = outcome(lambda: found.update(trained(model, data)))
    assert rig.is_plain != ("the chief's are sent to all" in said), said
    return found


def shuffled_arrays(rig):
    """With frozen weights, an epoch's loss is the same in any order, if it has each row once."""
    model = rig.model(micro_batch_size=3)
    model.optimizer.learning_rate = 0.0
    keras.utils.set_random_seed(rig.index)
    return trained(model, X, Y, batch_size=16, shuffle=True)["history"]


def normed(synchronized):
    keras.utils.set_random_seed(0)
    norm = keras.layers.BatchNormalization(momentum=0.5, synchronized=synchronized)
    layers = [keras.layers.Dense(5, use_bias=False), norm, keras.layers.Dense(2)]
    return keras.Sequential([keras.Input([3]), *layers])


def synchronized_norm(rig):
    """Two passes clip on each replica, so nothing is clipped here."""
    model = rig.model(lambda: normed(not rig.is_plain), clip=None, micro_batch_size=3)
    return trained(model, X[:32], Y[:32], batch_size=16, validation_data=VALIDATION)


def own_step(rig):
    class Own(keras.Sequential):
        def train_step(self, data):
            return {**super().train_step(data), "x": tf.reduce_mean(data[0])}

    model = rig.model(lambda: Own([keras.Input([3]), *mlp().layers]), steps=1)
    return trained(model, X, Y, batch_size=16)


def named_parts(rig):
    """A model that `fit` must build, with two outputs, on a PyDataset."""

    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.layers.Dense(2, kernel_initializer="identity")

        def call(self, x):
            return {"a": self.body(x["first"]), "b": self.body(x["second"])}

    class Data(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, i):
            x, y = X[11 * i : 11 * i + 11], Y[11 * i : 11 * i + 11]
            return {"first": x, "second": -x}, {"a": y, "b": 2 * y}

    model = rig.model(Heads, {"a": "mse", "b": "mae"}, micro_batch_size=4)
    return trained(model, Data()) | {"predict": model.predict(Data(), verbose=0)}


def stopping(rig):
    """Both callbacks act only if each worker sees the one validation loss."""
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10),
        keras.callbacks.EarlyStopping(patience=3, min_delta=10, restore_best_weights=True),
    ]
    options = {"validation_data": VALIDATION, "epochs": 9, "callbacks": callbacks}
    return trained(rig.model(micro_batch_size=3), dataset(), **options)


def one_stops(rig):
    model = rig.model(micro_batch_size=3)

    def stop(batch, logs):
        model.stop_training = batch == 1 and (rig.is_plain or rig.index == 1)

    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    callbacks = keras.callbacks.CallbackList([stopper], add_history=True, model=model)
    history = model.fit(X, Y, 16, 2, 0, callbacks, shuffle=False).history
    return {"weights": weights_of(model), "history": history}


def coupled_model(rig, **options):
    """Its norm, its dropout and its loss all need the whole batch."""

    def make():
        keras.utils.set_random_seed(0)
        stack = keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(2)
        return keras.Sequential([mlp(), *stack])

    return rig.model(make, coupled.info_nce, {"metrics": ["mae"]}, global_batch=True, **options)


def global_batch(rig):
    """The last batch has one row, so the second worker has none."""
    model = coupled_model(rig, micro_batch_size=3)
    return trained(model, X, Y, batch_size=16, validation_data=VALIDATION)


def global_shards(rig):
    return trained(coupled_model(rig), uneven_shards(rig))


def global_window(rig):
    found = trained(coupled_model(rig, steps=4), X, Y, batch_size=16 if rig.is_plain else 4)
    return {name: found[name] for name in ("weights", "history")}


def global_generated(rig):
    """Some of split mode's generated cases, with state, stateful draws and fixed rows."""
    options = {} if rig.is_plain else {"micro_batch_size": 3, "global_batch": True}
    found = [test_generated_steps.trained(x, 1, rig.strategy, **options) for x in (1, 2, 3, 12)]
    return [[each.real for each in state] for _, _, state in found]


def kept_shards(rig):
    """Repeated ids make the window keep its batches, which each worker reads for itself."""
    data, model = sentences(32), rig.model(tagger, "sparse_categorical_crossentropy", steps=2)
    if rig.is_plain:
        return trained(model, *data, batch_size=16)["weights"]
    rows = tf.data.Dataset.from_tensor_slices(data)
    shards = rig.strategy.distribute_datasets_from_function(
        lambda context: rows.shard(2, rig.index).batch(context.get_per_replica_batch_size(8))
    )
    return trained(model, shards)["weights"]


EXACT = [
    global_batch,
    global_shards,
    global_window,
    global_generated,
    kept_shards,
    arrays,
    automatic,
    long_rows,
    large_images,
    running_out,
    running_out_again,
    class_weights,
    masks,
    leftovers,
    generator,
    files,
    distributed,
    shards,
    sharding_off,
    other_orders,
    shuffled_arrays,
    synchronized_norm,
    own_step,
    named_parts,
    stopping,
    one_stops,
]


def two_passes(rig):
    """The norm and the loss both see one replica's rows."""

    def centred(y, predicted):
        return tf.square(y - predicted + tf.reduce_mean(predicted, 0))

    model = rig.model(lambda: normed(False), centred, micro_batch_size=3)
    found = trained(model, X[:32], Y[:32], batch_size=16)
    return {"weights": found["weights"], "loss": found["history"]["loss"]}


def norm_without_rows(rig):
    """The last batch gives the second worker's norm no rows to average."""
    model = rig.model(lambda: normed(False), micro_batch_size=3)
    return trained(model, X, Y, batch_size=16, validation_data=VALIDATION)


def saving(rig):
    """Each save but the last finds a window that is not empty."""
    folder, model = rig.folder, rig.model(steps=4, leftover="carry")
    best = keras.callbacks.ModelCheckpoint(folder / "new/best.keras", "loss", save_best_only=True)
    callbacks = [
        best,
        keras.callbacks.ModelCheckpoint(folder / "{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        keras.callbacks.BackupAndRestore(folder / "backup", double_checkpoint=True),
    ]
    found = trained(model, dataset(4), callbacks=callbacks)
    for _ in range(5):
        model.save(folder / "all.keras")
        loaded = weights_of(keras.saving.load_model(folder / "all.keras"))
    if rig.index == 0:
        model.save(folder / "chief.keras")
    return found | {"best": best.best, "loaded": loaded}


def alone(rig):
    """Each predicts other rows, and then only one does."""
    model = rig.model()
    found = [model.predict(X[rig.index :: 2], verbose=0)]
    return found + [model.predict(X, verbose=0) for _ in range(rig.index)]


def refusals(rig):
    model, count = rig.model(steps=2), 8 + 8 * rig.index
    unknown = dataset(4).take(2 + 2 * rig.index).filter(lambda *_: True)
    backup = keras.callbacks.BackupAndRestore(rig.folder / "kept", delete_checkpoint=False)
    elsewhere = keras.callbacks.BackupAndRestore(rig.folder / ["kept", "other"][rig.index])
    spread = rig.strategy.experimental_distribute_dataset(dataset())
    found = {
        "lengths": outcome(lambda: fit(model, (X[:count], Y[:count]), 4)),
        "unknown lengths": outcome(lambda: trained(model, unknown)),
        "predict": outcome(lambda: model.predict(spread)),
    }
    trained(model, dataset(), callbacks=[backup])
    found["backup"] = outcome(lambda: trained(model, dataset(), callbacks=[elsewhere]))
    model.train_on_batch(X, Y)
    calls = [lambda: model.save(rig.folder / "x.keras"), lambda: model.train_on_batch(X, Y)]
    found["save"] = outcome(calls[rig.index])

    class Own(keras.Sequential):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    own = rig.model(lambda: Own([keras.Input([3]), *mlp().layers]), micro_batch_size=3)
    found["own function"] = outcome(lambda: fit(own, (X, Y), 16))

    def loss(y, predicted):
        return tf.debugging.check_numerics(y, "a bad row") - predicted

    # Only the second worker gets that row.
    bad = np.where(np.arange(33)[:, None] == 15, np.nan, Y)
    model = rig.model(loss=loss, micro_batch_size=3)
    return found | {"failed step": outcome(lambda: fit(model, (X, bad), 16))}


def collectives(rig):
    """Where each exchange of the one gradient is: of float32, and not known to be small."""

    def places(nodes, library, path):
        for node in nodes:
            if node.op.startswith("CollectiveReduce") and node.attr["T"].type == tf.float32:
                shape = tf.TensorShape(node.attr["_output_shapes"].list.shape[0])
                yield from [path] * ((shape.num_elements() or 1000) >= 1000)
            for attribute in node.attr.values():
                for name in filter(None, (f.name for f in (attribute.func, *attribute.list.func))):
                    kind = [node.op.removeprefix("Stateless")] * ("Call" not in node.op)
                    yield from places(library[name].node_def, library, path + kind)

    def of(**options):
        seen = []

        class Spy(keras.Sequential):
            def compute_metrics(self, *args, **kwargs):
                seen.append(graphs.outermost_function_graph())
                return super().compute_metrics(*args, **kwargs)

        model = rig.model(
            lambda: Spy([keras.Input([3]), keras.layers.Dense(400, use_bias=False)]), **options
        )
        fit(model, (X, Y[:, :1]), 16)
        graph = seen[-1].as_graph_def(add_shapes=True)
        library = {each.signature.name: each for each in graph.library.function}
        return list(places(graph.node, library, []))

    return {"split": of(micro_batch_size=2), "both": of(steps=2, micro_batch_size=2)}


def ungated(rig):
    """For each step, the dtypes of the strategy's exchanges that wait for no gate on the host."""

    def is_exchange(op):
        return any(x.type.startswith("Collective") for x in copies.ops_within([op]))

    def is_gate(op):
        return op.type.startswith("Collective") and tf.get_static_value(op.inputs[2]) == peers._KEY

    def of(graph):
        behind, found = set(), []
        for op in copies.in_order(graph.get_operations()):
            # TensorFlow also chains the ops with effects, but not NCCL's to the host's.
            waits = [x for x in op.control_inputs if not copies.is_stateful(x)]
            if is_gate(op) or not behind.isdisjoint([*waits, *(x.op for x in op.inputs)]):
                behind.add(op)
            elif is_exchange(op):
                found.append(op.outputs[0].dtype.name)
        return {"gates": sum(map(is_gate, behind)), "before": found}

    def spied(method, **options):
        model = rig.model(compiling={"metrics": ["mae"]}, **options)
        with graphs_that_run() as ran:
            getattr(model, method)(X[:16], Y[:16], batch_size=16, verbose=0)
        (found,) = (x for x in map(of, ran) if x["gates"] or x["before"])
        return found

    options = {"micro_batch_size": 3, "memory_limit": "1GB"}
    return {method: spied(method, **options) for method in ("fit", "evaluate")}


def join(replicas=1):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * replicas
    )

    def devices(_, resolver, worker):
        return tuple(f"{worker}/device:CPU:{i}" for i in range(replicas)), "CPU"

    # TensorFlow gives a worker several replicas only if it has several accelerators.
    kind = "tensorflow.python.distribute.collective_all_reduce_strategy.CollectiveAllReduceExtended"
    with mock.patch(f"{kind}._initialize_local_devices", devices):
        return tf.distribute.MultiWorkerMirroredStrategy()


def cases(folder, replicas, *names):
    rig, found = Rig(folder, join(int(replicas))), {}
    assert rig.strategy.num_replicas_in_sync == 2 * int(replicas)
    for name in names:
        found[name] = globals()[name](rig)
    Path(folder, f"{rig.index}.pickle").write_bytes(pickle.dumps(found))


def resumable(rig, victim=None):
    """The victim dies within a step of the second epoch, while the other waits for its gradient."""

    def die():
        if (rig.folder / "resumed/training_metadata.json").exists() and rig.index == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    model = rig.model(micro_batch_size=3)
    if victim is not None:
        model.optimizer.register_micro_batch_hook(die)
    backup = keras.callbacks.BackupAndRestore(rig.folder / "resumed")
    return trained(model, dataset(), epochs=3, callbacks=[backup])


def killed(folder, victim):
    resumable(Rig(folder, join()), int(victim))


if __name__ == "__main__":
    autotuning.switch_off()
    globals()[sys.argv[1]](*sys.argv[2:])
