"""What holds for a hook under either checkpoint class."""

import copy
import warnings

import keras
import pytest
import tensorflow as tf

from tf_accum.checkpoint import Checkpoint, SaveableHook

pytestmark = pytest.mark.filterwarnings("error:.*[Hh]ook '")

ASYNC = tf.train.CheckpointOptions(enable_async=True)
both_classes = pytest.mark.parametrize("cls", [tf.train.Checkpoint, Checkpoint], ids=["tf", "ours"])


class Probe(SaveableHook):
    """Calls `change` before a save, and records `observe()` after a restore."""

    def __init__(self, change=lambda: None, observe=lambda: None):
        super().__init__("probe")
        self.change, self.observe = change, observe
        self.saves, self.seen = 0, ()

    def before_save(self):
        self.saves += 1
        self.change()

    def after_restore(self):
        self.seen = (*self.seen, self.observe())


class Snapshotted(tf.Module):
    """Like an accumulator, copies its state when it is serialized."""

    def __init__(self):
        super().__init__()
        total = tf.Variable(0)
        self.total = lambda: total  # A closure, so that the variable is not tracked.

    def _serialize_to_tensors(self):
        return {"total": self.total() + 0}

    def _restore_from_tensors(self, restored_tensors):
        return self.total().assign(restored_tensors["total"])

    def _copy_trackable_to_cpu(self, object_map):
        if self not in object_map:
            object_map[self] = Snapshotted()
        object_map[self]._restore_from_tensors(self._serialize_to_tensors())


def counting(cls, make_variable=tf.Variable):
    variable = make_variable(0.0)
    hook = Probe(lambda: variable.assign_add(1.0), lambda: float(variable.numpy()))
    return cls(variable=variable, hook=hook)


def stored(path, name):
    return tf.train.load_variable(path, f"{name}/.ATTRIBUTES/VARIABLE_VALUE")


@both_classes
@pytest.mark.parametrize("make_variable", [tf.Variable, keras.Variable])
@pytest.mark.parametrize(("save", "load"), [("save", "restore"), ("write", "read")])
def test_each_method_fires_once_around_the_values(cls, make_variable, save, load, tmp_path):
    saved = counting(cls, make_variable)
    paths = [getattr(saved, save)(tmp_path / name) for name in "ab"]
    assert (saved.hook.saves, saved.hook.seen) == (2, ())

    loaded = counting(cls, make_variable)
    for path in paths:
        getattr(loaded, load)(path).assert_consumed()
    assert (loaded.hook.saves, loaded.hook.seen) == (0, (1.0, 2.0))


@pytest.mark.parametrize(
    ("writer", "reader"), [(tf.train.Checkpoint, Checkpoint), (Checkpoint, tf.train.Checkpoint)]
)
def test_the_classes_read_each_others_files(writer, reader, tmp_path):
    path = counting(writer).save(tmp_path / "c")
    loaded = counting(reader)
    loaded.restore(path).assert_consumed()
    assert loaded.hook.seen == (1.0,)


@both_classes
def test_manager_with_nothing_to_restore_runs_no_hook(cls, tmp_path):
    checkpoint = counting(cls)
    checkpoint.restore(None)
    manager = tf.train.CheckpointManager(checkpoint, tmp_path, 1)
    manager.restore_or_initialize()
    assert checkpoint.hook.seen == ()
    manager.save()
    manager.restore_or_initialize()
    assert (checkpoint.hook.saves, checkpoint.hook.seen) == (1, (1.0,))


@pytest.mark.parametrize(
    ("cls", "options"), [(tf.train.Checkpoint, None), (Checkpoint, None), (Checkpoint, ASYNC)]
)
def test_hook_that_raises_leaves_the_previous_checkpoint(cls, options, tmp_path):
    checkpoint = counting(cls)
    manager = tf.train.CheckpointManager(checkpoint, tmp_path, 1)
    first = manager.save(options=options)
    checkpoint.hook.change = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        manager.save(options=options)
    manager.sync()
    assert tf.train.latest_checkpoint(tmp_path) == first
    assert stored(first, "variable") == 1

    checkpoint.hook.change = lambda: checkpoint.variable.assign(7)
    last = manager.save(options=options)
    manager.sync()
    assert stored(last, "variable") == 7


@both_classes
def test_hook_is_found_once_wherever_it_is(cls, tmp_path):
    root, shared, beside = tf.Module(), Probe(), Probe()
    root.hooks = [shared, {"again": shared}]
    root.layer = keras.layers.Dense(1)
    root.layer.hook = Probe()
    checkpoint = cls(root, beside=beside)
    checkpoint.restore(checkpoint.save(tmp_path / "c"))
    for hook in (shared, beside, root.layer.hook):
        assert (hook.saves, len(hook.seen)) == (1, 1)


@both_classes
def test_hook_needs_no_constructor_call_and_stores_its_attributes(cls, tmp_path):
    class Bare(SaveableHook):
        def __init__(self):
            self.count = tf.Variable(0)

        def before_save(self):
            self.count.assign_add(1)

    assert Bare().name == "Bare"
    assert stored(cls(hook=Bare()).save(tmp_path / "c"), "hook/count") == 1


def test_copy_of_a_hook_fires_instead_of_the_original(tmp_path):
    original = Probe()
    tf.train.Checkpoint(hook=original).save(tmp_path / "a")
    duplicate = copy.copy(original)
    tf.train.Checkpoint(hook=duplicate).save(tmp_path / "b")
    assert (original.saves, duplicate.saves) == (1, 2)


@both_classes
def test_delayed_restore_fires_when_the_hook_is_attached(cls, tmp_path):
    path = cls(part=counting(tf.train.Checkpoint)).save(tmp_path / "c")
    checkpoint = cls()
    status = checkpoint.restore(path)
    checkpoint.part = counting(tf.train.Checkpoint)
    status.assert_consumed()
    assert checkpoint.part.hook.seen == (1.0,)


@both_classes
def test_warns_when_the_hooks_variables_are_still_to_be_restored(cls, tmp_path):
    hook = Probe()
    hook.late = tf.Variable(3)
    path = cls(hook=hook).save(tmp_path / "c")
    loaded = cls(hook=Probe())
    with pytest.warns(UserWarning, match=r"'probe' runs after_restore\(\) before \['late'\]"):
        loaded.restore(path)
    loaded.hook.late = tf.Variable(0)
    assert (int(loaded.hook.late), len(loaded.hook.seen)) == (3, 1)


@both_classes
def test_in_tf_function_ops_run_on_every_call(cls, tmp_path):
    checkpoint, path = counting(cls), str(tmp_path / "c")
    write = tf.function(lambda: checkpoint.write(path))
    with pytest.warns(UserWarning, match="'probe' is being traced"):
        write()
    write()
    assert (stored(path, "variable"), checkpoint.hook.saves) == (2, 1)


@both_classes
def test_session_is_refused(cls, tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session():
        checkpoint = cls(hook=Probe())
        with pytest.raises(RuntimeError, match="'probe' needs eager execution"):
            checkpoint.write(str(tmp_path / "c"))


@both_classes
def test_mirrored_variable(cls, tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        checkpoint = counting(cls)
    assert stored(checkpoint.save(tmp_path / "c"), "variable") == 1


def test_saved_model_warns_and_needs_nothing_of_ours(tmp_path):
    root = tf.Module()
    root.hook = Probe()
    root.hook.value = tf.Variable(4)
    with pytest.warns(UserWarning, match="'probe' does not run for a SavedModel"):
        tf.saved_model.save(root, str(tmp_path))
    assert b"TfAccum" not in (tmp_path / "saved_model.pb").read_bytes()
    assert int(tf.saved_model.load(str(tmp_path)).hook.value) == 4


def test_name_must_be_a_string():
    with pytest.raises(TypeError, match="`name` must be a string"):
        SaveableHook(tf.Module())


class TestStockCheckpoint:
    def test_async_save_is_refused(self, tmp_path):
        checkpoint = counting(tf.train.Checkpoint)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"'probe'.*Use tf_accum\.Checkpoint"):
                checkpoint.save(str(tmp_path / "c"), ASYNC)
        assert not list(tmp_path.iterdir())

    def test_async_save_is_refused_for_a_hook_added_later(self, tmp_path):
        checkpoint = tf.train.Checkpoint(part=tf.Module())
        first = checkpoint.save(str(tmp_path / "c"), ASYNC)
        checkpoint.sync()
        checkpoint.part.hook = Probe()
        with pytest.warns(UserWarning, match="'probe'"):
            checkpoint.save(str(tmp_path / "c"), ASYNC)
            checkpoint.sync()
        with pytest.raises(RuntimeError, match="'probe'"):
            checkpoint.save(str(tmp_path / "c"), ASYNC)
        assert tf.train.latest_checkpoint(tmp_path) == first

    def test_async_save_is_fine_without_before_save(self, tmp_path):
        class Restored(SaveableHook):
            count = 0

            def after_restore(self):
                self.count += 1

        checkpoint = tf.train.Checkpoint(hook=Restored())
        checkpoint.restore(checkpoint.save(str(tmp_path / "c"), ASYNC))
        assert checkpoint.hook.count == 1

    def test_warns_of_state_that_is_copied_too_early(self, tmp_path):
        hook = Probe()
        hook.parts = [iter(tf.data.Dataset.range(3)), Snapshotted()]
        with pytest.warns(UserWarning, match=r"\['OwnedIterator', 'Snapshotted'\] before hook"):
            tf.train.Checkpoint(hook=hook).save(tmp_path / "c")

    def test_does_not_warn_of_a_model(self, tmp_path):
        hook = Probe()
        hook.model = keras.Sequential([keras.Input([2]), keras.layers.Dropout(0.5)])
        hook.model.add(keras.layers.Dense(1))
        hook.generator = tf.random.Generator.from_seed(0)
        tf.train.Checkpoint(hook=hook).save(tmp_path / "c")
        assert hook.saves == 1

    def test_status_reports_a_hook_that_the_file_lacks(self, tmp_path):
        path = tf.train.Checkpoint(variable=tf.Variable(5.0)).save(tmp_path / "c")
        with pytest.raises(AssertionError, match="Trigger of hook 'probe'"):
            counting(tf.train.Checkpoint).restore(path).assert_existing_objects_matched()


class TestOurCheckpoint:
    @staticmethod
    def every_kind_of_state():
        variable, window = tf.Variable(0), Snapshotted()
        iterator = iter(tf.data.Dataset.range(100))
        hook = Probe(
            lambda: (variable.assign_add(1), window.total().assign_add(1), next(iterator)),
            lambda: (int(variable), int(window.total()), int(next(iterator))),
        )
        return Checkpoint(variable=variable, window=window, iterator=iterator, hook=hook)

    @pytest.mark.parametrize("options", [None, ASYNC], ids=["sync", "async"])
    @pytest.mark.parametrize("route", ["save", "write", "manager"])
    def test_changes_to_any_state_are_stored(self, route, options, tmp_path):
        saved = self.every_kind_of_state()
        manager = tf.train.CheckpointManager(saved, tmp_path, 3)
        paths = [
            manager.save(options=options)
            if route == "manager"
            else getattr(saved, route)(str(tmp_path / name), options)
            for name in "abc"
        ]
        for path in paths:
            saved.restore(path, options)
        assert saved.hook.saves == 3
        assert saved.hook.seen == ((1, 1, 1), (2, 2, 2), (3, 3, 3))

        loaded = self.every_kind_of_state()
        loaded.restore(paths[1]).expect_partial()
        assert loaded.hook.seen == ((2, 2, 2),)

    @pytest.mark.parametrize("root", [False, True])
    def test_async_save_sees_objects_added_later(self, root, tmp_path):
        part = tf.Module()
        checkpoint = Checkpoint(part) if root else Checkpoint()
        owner = part if root else checkpoint
        checkpoint.save(str(tmp_path / "c"), ASYNC)
        checkpoint.sync()
        owner.late = tf.Variable(0)
        owner.hook = Probe(lambda: owner.late.assign_add(1))
        path = checkpoint.save(str(tmp_path / "c"), ASYNC)
        owner.late.assign(50)
        checkpoint.sync()
        assert (path[-2:], stored(path, "late"), owner.hook.saves) == ("-2", 1, 1)

    def test_numbering_goes_on_after_async_saves(self, tmp_path):
        for expected in ("ckpt-1", "ckpt-2", "ckpt-3"):
            manager = tf.train.CheckpointManager(counting(Checkpoint), tmp_path, 1)
            manager.restore_or_initialize()
            assert manager.save(options=ASYNC).endswith(expected)
            manager.sync()

    def test_sync_raises_the_error_of_an_async_save(self, tmp_path):
        (tmp_path / "file").touch()
        checkpoint = counting(Checkpoint)
        checkpoint.save(str(tmp_path / "file" / "under" / "c"), ASYNC)
        with pytest.raises(tf.errors.OpError, match="file"):
            checkpoint.sync()

    def test_runs_a_hook_that_the_file_lacks(self, tmp_path):
        path = tf.train.Checkpoint(variable=tf.Variable(5.0)).save(tmp_path / "c")
        loaded = counting(Checkpoint)
        loaded.restore(path)
        assert loaded.hook.seen == (5.0,)

    def test_failed_restore_runs_no_hook(self, tmp_path):
        checkpoint = counting(Checkpoint)
        with pytest.raises(tf.errors.NotFoundError):
            checkpoint.restore(tmp_path / "missing")
        assert checkpoint.hook.seen == ()

    def test_restore_in_tf_function_is_refused(self, tmp_path):
        checkpoint = counting(Checkpoint)
        path = checkpoint.write(tmp_path / "c")
        with pytest.raises(RuntimeError, match="'probe' needs an eager restore"):
            tf.function(lambda: checkpoint.read(path))()

    def test_runs_a_hook_that_another_attaches(self, tmp_path):
        checkpoint = Checkpoint()
        checkpoint.first = Probe(lambda: setattr(checkpoint, "second", Probe()))
        checkpoint.save(tmp_path / "c")
        assert (checkpoint.first.saves, checkpoint.second.saves) == (1, 1)

    def test_runs_hooks_in_the_containers_of_a_keras_layer(self, tmp_path):
        layer = keras.layers.Dense(1)
        layer.listed, layer.named = [Probe()], {"hook": Probe()}
        checkpoint = Checkpoint(layer=layer)
        checkpoint.restore(checkpoint.save(tmp_path / "c"))
        for hook in (layer.listed[0], layer.named["hook"]):
            assert (hook.saves, len(hook.seen)) == (1, 1)

        # Whether Keras tracks the list depends on its version; a loss must never be silent.
        layer.listed[0].state = tf.Variable(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            path = checkpoint.save(tmp_path / "c")
        is_stored = any("/state/" in name for name, _ in tf.train.list_variables(path))
        assert is_stored != any("own state is not in" in str(w.message) for w in caught)
