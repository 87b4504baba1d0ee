"""`train` again, after Ctrl-C or an error."""

import contextlib
import os
import random
import signal
import threading

import keras
import pytest
import tensorflow as tf

import tf_accum
from tests.support import mirrored, mlp
from tests.training.runs import at_call, batches, bits, checkpoints_in, network, start, undisturbed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell's background job ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


# With it, the window adds up gradients, and each batch calls the hooks at once.
STREAMING = {"component": "WholeBatch"}


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def fail():
    raise OSError("for once")


def after(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (original(*args, **kwargs), action())[0])


def stops_until_the_end(trainer):
    for stops in range(1000):
        with contextlib.suppress(KeyboardInterrupt):
            trainer.train()
            return stops


def test_ctrl_c_in_the_data_a_step_a_save_and_an_evaluation(tmp_path):
    trainer = start(tmp_path, eval_dataset=batches().take(2), evaluate_every=4, keep=9, **STREAMING)
    after(trainer._feed, "next", at_call(1, ctrl_c))
    trainer.optimizer.register_micro_batch_hook(at_call(3, ctrl_c))
    after(trainer._saves.place, "write", at_call(3, ctrl_c))
    after(trainer._eval_feed, "next", at_call(1, ctrl_c))
    for used in 1, 3, 6, 8:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        assert 2 * trainer.updates + int(trainer.optimizer.num_accumulated()) == used
    assert checkpoints_in(tmp_path) == [1, 2, 3]
    assert "val_loss" in trainer.train()[-1]
    assert bits(trainer) == undisturbed(**STREAMING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replicas", "options"),
    [(1, {}), (2, {}), (1, {"steps": None}), (1, {"micro_batch_size": 3, "checkpoint_dir": None})],
)
def test_ctrl_c_at_random_moments(tmp_path, replicas, options):
    def make(folder):
        with (mirrored() if replicas > 1 else tf.distribute.get_strategy()).scope():
            model, optimizer = network(), keras.optimizers.Adam(use_ema=True)
        data, evaluation = batches().repeat(30), {"eval_dataset": batches(), "evaluate_every": 7}
        return start(tmp_path / folder, optimizer, model, data, **evaluation, **options)

    (whole := make("whole")).train()
    trainer, delays, timers = make("stopped"), random.Random(0), []

    def press_soon():
        # Past the end there would be no call of `train` for it to reach.
        if trainer._used < 250 and not any(timer.is_alive() for timer in timers):
            delay = delays.uniform(0, 0.02)
            timers.append(threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]))
            timers[-1].start()

    after(trainer, "_prepare", press_soon)
    assert stops_until_the_end(trainer) > 5
    assert bits(trainer) == bits(whole)


def test_a_second_ctrl_c_stops_at_once_and_a_programs_own_handler_decides():
    trainer, seen = start(), []
    after(
        trainer._step.joiner, "add", at_call(2, lambda: (ctrl_c(), ctrl_c(), seen.append("late")))
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.optimizer.register_update_hook(at_call(1, ctrl_c))
    signal.signal(signal.SIGINT, lambda *_: seen.append("own"))
    try:
        trainer.train()
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (seen, bits(trainer)) == (["own"], undisturbed())


def test_errors_before_a_step_after_it_and_in_a_save_lose_nothing(tmp_path):
    trainer = start(tmp_path, keep=9, **STREAMING)
    after(trainer._runner, "_train_function", at_call(4, fail))
    trainer.optimizer.register_micro_batch_hook(at_call(3, fail))
    after(trainer._folder, "_write", at_call(3, fail))
    with pytest.raises(OSError, match="for once"):
        trainer.train()
    assert trainer._runner.again
    with pytest.warns(UserWarning, match="batch runs again"):
        trainer.train(updates=trainer.updates)
    assert checkpoints_in(tmp_path) == [1]
    for error in tf.errors.OpError, OSError:
        with pytest.raises(error, match="for once"):
            trainer.train()
    trainer.train()
    assert bits(trainer) == undisturbed(**STREAMING)
    saves = (tf.train.load_checkpoint(tmp_path / f"ckpt-{n}") for n in checkpoints_in(tmp_path))
    used = [save.get_tensor("progress/.ATTRIBUTES/VARIABLE_VALUE")[0] for save in saves]
    assert used == [0, 3, 6, 9, 10]


@pytest.mark.slow
def test_a_batch_that_fails_among_its_micro_batches_counts_once():
    whole, trainer = (start(model=mlp(), micro_batch_size=2) for _ in range(2))
    whole.train()
    trainer.optimizer.register_micro_batch_hook(at_call(5, fail))
    with pytest.raises(tf.errors.OpError, match="for once"):
        trainer.train()
    with pytest.warns(UserWarning, match="batch runs again"):
        trainer.train()
    assert bits(trainer) == bits(whole)


@pytest.mark.parametrize("where", ["step", pytest.param("data", marks=pytest.mark.slow)])
def test_a_bad_batch_is_left_out_with_a_warning(where):
    def checked(x):
        return tf.debugging.check_numerics(x, "bad batch")

    data = batches().enumerate().map(lambda i, b: (b[0] / tf.cast(i != 3, tf.float32), b[1]))
    if where == "data":
        model, data = mlp(), data.map(lambda x, y: (checked(x), y))
    else:
        model = keras.Sequential([tf_accum.row_wise(keras.layers.Lambda(checked)), mlp()])
    trainer = start(model=model, dataset=data, jit_compile=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad batch"):
        trainer.train()
    if where == "step":
        with pytest.warns(UserWarning, match="runs again"), pytest.raises(tf.errors.OpError):
            trainer.train()
    with pytest.warns(UserWarning, match="goes on without the data"):
        trainer.train()
    assert trainer._used == 9
