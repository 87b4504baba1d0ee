"""Past `memory_limit`, what stages keep goes to the host, and then to files without names."""

import errno
import itertools
import os
import re
import tempfile
import time
import types

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import tf_accum
from tests.peaks import peak_bytes
from tests.sizing.rigs import limit_only_the_shelf
from tests.split import coupled, normed
from tests.split.comparing import Gauge, assert_fits_alike, most_rows, pair, slow
from tests.split.normed import images
from tests.support import assert_same_weights, fit, mirrored
from tf_accum import memory, spool
from tf_accum.runtime import shelved
from tf_accum.runtime.shelf import Shelf

pytestmark = pytest.mark.filterwarnings("error::tf_accum.InexactWarning")
X, Y = images()
# One of the tensors that the small models keep.
TENSOR = 17 * 6 * 6 * 3 * 4


class Disk:
    """Notes the files that are made. The one with the number `fills_at` finds the disk full."""

    def __init__(self, folder):
        self.folder, self.files, self.fills_at = folder, [], None
        self._make = tempfile.TemporaryFile

    def __call__(self, **options):
        is_full = len(self.files) == self.fills_at
        self.files.append(open("/dev/full", "w+b") if is_full else self._make(**options))  # noqa: SIM115
        assert not self.names(), "a killed process would leave this behind"
        return self.files[-1]

    def names(self):
        return [name for name in os.listdir(self.folder) if name.startswith("tf_accum")]

    def assert_clean(self):
        assert all(file.closed for file in self.files)
        assert not self.names()


@pytest.fixture
def disk(monkeypatch, tmp_path):
    limit_only_the_shelf(monkeypatch)
    monkeypatch.setattr(spool, "folder_on_disk", lambda: str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", made := Disk(tmp_path))
    yield made
    made.assert_clean()


@pytest.mark.parametrize(
    ("limit", "mode"),
    [
        ("1B", "eager"),
        slow(f"{TENSOR * 3 // 2}B", "graph"),
        slow("1B", "xla"),
        slow("1GiB", "graph"),
    ],
)
def test_the_result_is_the_same_wherever_tensors_are_kept(limit, mode, disk):
    twins = pair(normed.sequential, mode=mode, memory_limit=limit)
    assert_fits_alike(twins, X, Y, batch_size=17, epochs=1 if mode == "eager" else 2)
    assert bool(disk.files) == (limit != "1GiB")
    assert "What is kept past" in tf_accum.explain(twins[0])


@pytest.mark.slow
def test_several_steps_in_one_execution_each_have_the_whole_limit(disk):
    twins = pair(
        normed.sequential,
        compiling=lambda: {"steps_per_execution": 4},
        memory_limit=f"{4 * TENSOR}B",
    )
    assert_fits_alike(twins, *images(4 * 17), batch_size=17)
    assert not disk.files


@pytest.mark.slow
def test_replicas(disk):
    twins = pair(
        lambda: normed.resnet(blocks=1, rate=0.2, synchronized=True),
        strategy=mirrored(),
        shares_strategy=True,
        memory_limit=f"{TENSOR // 2}B",
    )
    assert_fits_alike(twins, *images(16), batch_size=16)
    assert disk.files


@pytest.mark.slow
def test_16_bit_tensors_come_back_bit_for_bit(disk):
    def make():
        return normed.sequential(dtype="mixed_bfloat16")

    models = [pair(make, memory_limit=limit)[0] for limit in ("1B", None)]
    for model in models:
        model.train_on_batch(X, Y)
    assert_same_weights(*models, 1e-7)
    assert disk.files


@pytest.mark.slow
def test_a_persistent_tape_and_a_gradient_penalty_read_a_file_again(disk):
    def make():
        def part(width):
            stack = keras.layers.Dense(4), normed.Norm(), keras.layers.Dense(width, "tanh")
            return normed.gauged(*stack, shape=[2])

        return coupled.Gan(part(2), part(1), shares_tape=True, penalty=0.5)

    twins = pair(make, memory_limit="1B")
    assert_fits_alike(twins, Y, Y, batch_size=17, updates=False, tolerance=1e-4)
    assert disk.files


def with_own_step(wrap):
    """`wrap(loss_of, x)` gives the loss."""

    class Own(keras.Sequential):
        def train_step(self, data):
            def loss_of(x):
                return tf.reduce_mean((self(x, training=True) - data[1]) ** 2, 0)

            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(wrap(loss_of, data[0]))
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    stack = [x for _ in range(2) for x in (keras.layers.Dense(4, "tanh"), normed.Norm())]
    # TensorFlow cannot vectorize a gauge.
    first = keras.layers.Identity() if wrap is scaled_by_jacobian else Gauge()
    return Own([keras.Input([2]), first, *stack, keras.layers.Dense(2)])


def in_function(loss_of, x):
    return tf.function(loss_of)(x)


def in_branch(loss_of, x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: loss_of(x), lambda: tf.zeros([2]))


def in_loop(loss_of, x):
    start = 0, tf.zeros([2])
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, loss_of(x + y)), start)[1]


def scaled_by_jacobian(loss_of, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        losses = loss_of(x)
    return losses * tf.stop_gradient(tf.norm(tape.jacobian(losses, x)))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [in_function, in_branch, in_loop, scaled_by_jacobian])
def test_inner_graphs_wait_for_the_start_of_their_step(wrap, disk, monkeypatch):
    def late(shelf, replica, begin=Shelf.begin):
        time.sleep(0.2)
        begin(shelf, replica)
        files_at_start.append(len(disk.files))

    files_at_start = []
    monkeypatch.setattr(Shelf, "begin", late)
    twins = pair(lambda: with_own_step(wrap), memory_limit="1B")
    for model in twins:
        fit(model, (Y, Y), 17, epochs=2)
    assert_same_weights(*twins, 3e-5)  # Reordering the rows moves plain Keras's by 5e-6.
    assert wrap is scaled_by_jacobian or most_rows(twins[0]) == 4
    assert files_at_start == [0, len(disk.files) // 2] != [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("available", "uses_disk"), [(2**30, False), (2 * TENSOR, True)])
def test_an_accelerator_moves_tensors_to_the_host_first(available, uses_disk, disk, monkeypatch):
    monkeypatch.setattr(shelved, "is_on_host", lambda: False)
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: types.SimpleNamespace(available=available)
    )
    assert_fits_alike(pair(normed.sequential, memory_limit="1B"), X, Y, batch_size=17)
    assert bool(disk.files) == uses_disk


@pytest.mark.slow
def test_the_limit_holds(disk):
    _, y = images(4096, 1)
    limit, peaks = 12 * 2**20, []
    for each in ("1B", limit, None):
        model, _ = pair(lambda: normed.deep(8), size=64, memory_limit=each)
        peaks.append(peak_bytes(model.train_on_batch, y, y))
    assert peaks[0] + limit / 2 < peaks[1] < peaks[0] + 1.1 * limit < peaks[2]


def state_of(model):
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    return [np.array(each) for each in [*variables, *model.optimizer.variables]]


class OwnSgd(keras.optimizers.SGD):
    """No fused update takes it, so each variable has its own ops."""


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("eager", OwnSgd), slow("graph", OwnSgd), slow("graph", keras.optimizers.AdamW)],
)
def test_a_full_disk_moves_nothing_at_any_point_of_a_step(mode, kind, disk):
    def make():
        return normed.on_images(normed.Norm(), keras.layers.Dropout(0.3), normed.Norm())

    def limited():
        return pair(make, lambda: kind(0.01, weight_decay=0.5), mode=mode, memory_limit="1B")[0]

    model = limited()
    model.train_on_batch(X, Y)
    before, files = state_of(model), len(disk.files)
    assert files > 1
    for place in range(files):
        disk.fills_at = len(disk.files) + place
        said = f"1 B .* could not be kept in {re.escape(str(disk.folder))}: No space"
        with pytest.raises(OSError, match=said) as caught:
            model.train_on_batch(X, Y)
        assert caught.value.errno == errno.ENOSPC
        disk.assert_clean()
        np.testing.assert_equal(state_of(model), before)
    disk.fills_at, untroubled = None, limited()
    for each in (model, untroubled, untroubled):
        each.train_on_batch(X, Y)
    assert_same_weights(model, untroubled, 1e-6)


@pytest.mark.slow
def test_a_full_disk_within_an_inner_function_moves_nothing(disk):
    model, _ = pair(lambda: with_own_step(in_function), memory_limit="1B")
    model.train_on_batch(Y, Y)
    before, disk.fills_at = state_of(model), 2 * len(disk.files) - 1
    with pytest.raises(OSError, match="No space"):
        model.train_on_batch(Y, Y)
    np.testing.assert_equal(state_of(model), before)


@pytest.mark.slow
def test_a_full_disk_under_one_replica_moves_nothing_on_either(disk):
    def optimizer():
        return OwnSgd(0.1, weight_decay=0.5)

    model, _ = pair(normed.sequential, optimizer, strategy=mirrored(), memory_limit="1B")

    def state():
        parts = (
            model.distribute_strategy.experimental_local_results(v.value) for v in model.weights
        )
        return [np.array(each) for each in itertools.chain(*parts)]

    model.fit(*images(16), batch_size=16, verbose=0)
    before, disk.fills_at = state(), 2 * len(disk.files) - 1
    with pytest.raises(OSError, match="No space"):
        model.fit(*images(16), batch_size=16, verbose=0)
    np.testing.assert_equal(state(), before)


@pytest.mark.slow
def test_a_trainer_resumes_after_a_full_disk(disk, tmp_path):
    def trainer(folder):
        keras.utils.set_random_seed(0)
        data = tf.data.Dataset.from_tensor_slices(images(36)).batch(12)
        options = dict(checkpoint_dir=tmp_path / folder, checkpoint_every=1, progress=False)
        made = normed.sequential()
        return tf_accum.Trainer(
            made, "sgd", "mse", data, micro_batch_size=4, memory_limit="1B", **options
        )

    (untroubled := trainer("first")).train()
    disk.fills_at = len(disk.files) * 3 // 2
    with pytest.raises(OSError, match="No space"):
        trainer("second").train()
    (resumed := trainer("second")).train()
    assert_same_weights(resumed.model, untroubled.model, 0)


@pytest.mark.parametrize(
    ("given", "count"),
    [
        (np.int64(7 << 20), 7 << 20),
        (6e9, 6 * 10**9),
        ("1000000000", 10**9),
        ("5B", 5),
        ("6GiB", 6 << 30),
        ("6Gi", 6 << 30),
        ("6G", 6 * 10**9),
        ("512m", 512 * 10**6),
        (".5GB", 5 * 10**8),
        (" 1.5 mb\n", 1_500_000),
        ("80%", memory.Percent(80)),
        ("12.5 %", memory.Percent(12.5)),
    ],
)
def test_amounts(given, count):
    assert memory.checked_limit(given) == count


@pytest.mark.parametrize("given", [6, 6.5, "6", 16_000])
def test_a_small_number_with_no_unit_is_refused(given):
    model = keras.Sequential([keras.layers.Dense(1)])
    for size in ("auto", 4):
        with pytest.raises(ValueError, match=f'means {given} bytes. Give its unit, as in "'):
            tf_accum.accumulate(model, micro_batch_size=size, memory_limit=given)


@pytest.mark.parametrize(
    "given",
    [
        *(0, -1, 0.5, np.nan, np.inf, True, [1]),
        *("", "GB", "6 iB", "1,5GB", "-1GB", "0GB", "inf", "0%", "101%", "%", "6 GB free"),
    ],
)
def test_what_is_no_amount_is_refused(given):
    model = keras.Sequential([keras.layers.Dense(1)])
    with pytest.raises((TypeError, ValueError), match="memory_limit must be bytes, or text"):
        tf_accum.accumulate(model, micro_batch_size=4, memory_limit=given)
    assert "plain Keras" in tf_accum.explain(model)


def test_a_limit_needs_split_mode():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="Give micro_batch_size"):
        tf_accum.accumulate(model, steps=4, memory_limit="1GiB")
