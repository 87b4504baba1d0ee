"""Private names stay in `internals/` and `frameworks/`, and are where those expect them.

The sources are read, not imported, so that a name which has moved fails one test that says so.
"""

import ast
import inspect
import operator
import pkgutil
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from tests.backup.fits import Shuffling
from tests.support import mirrored

PACKAGE = Path(__file__).parents[1] / "tf_accum"
INTERNALS, ADAPTERS = PACKAGE / "internals", PACKAGE / "frameworks"
MODULES = [*INTERNALS.glob("[!_]*.py"), *ADAPTERS.glob("keras3/[!_]*.py")]
PRIVATE = re.compile(
    r"(tensorflow\.(python|compiler|(compat\.v\d\.)?__internal__)|(tensorflow\.|tf_)?keras\.src)\b"
)


def private_names(source, *, optional=True):
    """Returns the full path of each private name that `source` imports or reaches from an import.

    Without `optional`, leaves out imports that have a fallback, and so may be missing.
    """
    nodes = list(ast.walk(ast.parse(source)))
    if not optional:
        guarded = [node for node in nodes if isinstance(node, ast.Try) and node.handlers]
        skipped = {inner for node in guarded for inner in ast.walk(node)}
        nodes = [node for node in nodes if node not in skipped]
    names, bound = set(), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                names.add(prefix + alias.name)
                first = alias.name.split(".")[0]
                bound[alias.asname or first] = prefix + (alias.name if alias.asname else first)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in bound and re.fullmatch(r"[\w.]+", rest):
                names.add(f"{bound[root]}.{rest}")
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            names.update(str(each.value) for each in node.args if isinstance(each, ast.Constant))
    return sorted(filter(PRIVATE.match, names))


def moved(name, module):
    return (
        f"{name} is not in TensorFlow {tf.__version__} with Keras {keras.__version__}. "
        f"Find what replaces it, and update {module}."
    )


def exists(name):
    # TensorFlow deletes some subpackages from its namespace, so the split between module and
    # attribute has to be searched for.
    parts = name.split(".")
    for split in range(len(parts), 0, -1):
        try:
            pkgutil.resolve_name(f"{'.'.join(parts[:split])}:{'.'.join(parts[split:])}")
        except (ImportError, AttributeError):
            continue
        return True
    return False


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import tensorflow.python.eager", "tensorflow.python.eager"),
        ("from tensorflow import python", "tensorflow.python"),
        ("def f():\n from keras.src import backend as b\n b.x", "keras.src.backend.x"),
        ("import keras\nkeras.src.tree", "keras.src.tree"),
        ("import tensorflow as tf\ntf.__internal__.f().g", "tensorflow.__internal__.f"),
        ("importlib.import_module('keras.src.tree')", "keras.src.tree"),
    ],
)
def test_the_search_finds_private_names(source, expected):
    assert expected in private_names(source)


def test_the_lookup_tells_a_missing_name():
    assert exists("tensorflow.python.eager.context.context")
    assert not exists("tensorflow.python.eager.context.no_such_name")
    assert not exists("keras.src.no_such_module.name")


def sources():
    return [path for top in (PACKAGE, PACKAGE.parent / "examples") for path in top.rglob("*.py")]


def test_private_names_stay_in_their_folders():
    uses = [(path, name) for path in sources() for name in private_names(path.read_text())]
    assert {INTERNALS, ADAPTERS} <= {folder for path, _ in uses for folder in path.parents}
    found = [
        f"{path.relative_to(PACKAGE.parent)}: {name}"
        for path, name in uses
        if (ADAPTERS if "keras.src" in name else INTERNALS) not in path.parents
    ]
    assert not found, f"Keras's belong in frameworks/, and TensorFlow's in internals/: {found}"


def test_only_the_adapter_touches_what_keras_objects_keep_private():
    model = trained_model(None)
    owners = [model, model.optimizer, model.optimizer.inner_optimizer, model.weights[0]]
    private = {name for owner in owners for name in dir(owner) if re.match("_[a-z]", name)}
    private -= set(dir(tf.Module())) | set(dir(tf.Variable(0)))
    found = [
        f"{path.relative_to(PACKAGE.parent)}: {ast.unparse(node)}"
        for path in sources()
        if ADAPTERS not in path.parents and INTERNALS not in path.parents
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr in private
        and ast.unparse(node.value) not in ("self", "raw_ops")
    ]
    assert "_compile_loss" in private
    assert not found


def test_elsewhere_every_private_attribute_is_the_packages_own():
    """No import shows the use of a tensor's or a graph's."""
    used, own = set(), {"_replace", "_asdict", "_fields", "_exit"}  # Public, for all their looks.
    for path in sources():
        if ADAPTERS in path.parents or INTERNALS in path.parents:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Name):
                own.add(node.id)
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                (own if ast.unparse(node.value) == "self" else used).add(node.attr)
    assert "_replace" in used
    assert not used - own


def test_no_stack_thread_or_collection_is_consulted():
    banned = r"_getframe|currentframe|inspect\.stack|extract_stack|threading\.local|gc\.collect"
    assert not [path.name for path in sources() if re.search(banned, path.read_text())]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_imported_names_have_not_moved(path):
    names, module = private_names(path.read_text(), optional=False), path.name
    missing = [name for name in names if not exists(name)]
    assert not missing, moved(", ".join(missing), module)


def checkpoint_after_async_save(folder):
    checkpoint = tf.train.Checkpoint(variable=tf.Variable(0))
    checkpoint.save(str(folder / "c"), tf.train.CheckpointOptions(enable_async=True))
    checkpoint.sync()
    return checkpoint


def async_saver(folder):
    return checkpoint_after_async_save(folder)._async_checkpointer_impl


def inner_checkpoint(folder):
    return async_saver(folder).checkpointer()


def tape(_):
    with tf.GradientTape() as used:
        return used


def graph(_):
    return tf.function(lambda x: x + 1).get_concrete_function(tf.constant(1.0)).graph


def cluster_class(_):
    """That of a coordinator's `_cluster`. Making one would take a running cluster."""
    coordinator = tf.distribute.coordinator.ClusterCoordinator
    assert "self._cluster = Cluster(" in inspect.getsource(coordinator)
    return inspect.getmodule(coordinator).Cluster


def cluster_module(_):
    """With what only a running cluster's objects have, which its source must show."""
    module = inspect.getmodule(cluster_class(_))
    for name in "closure_queue", "_cancellation_mgr", "workers", "executor":
        assert f"self.{name} = " in inspect.getsource(module), moved(name, "clusters.py")
    return module


def seeded_context(_):
    tf.random.set_seed(0)
    return pkgutil.resolve_name("tensorflow.python.eager.context:context")()


def masked_tensor(_):
    return keras.layers.Masking()(tf.ones([1, 1, 1]))


def trained_model(_):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse", run_eagerly=True
    )
    model.train_on_batch(tf.ones([1, 1]), tf.ones([1, 1]))
    return model


def epoch(_):
    kind = pkgutil.resolve_name("keras.src.backend.tensorflow.trainer:TFEpochIterator")
    return kind(tf.distribute.get_strategy(), tf.data.Dataset.range(1).batch(1))


def array_adapter(_):
    return type(epoch(_))(tf.distribute.get_strategy(), tf.ones([1])).data_adapter


def py_dataset_adapter(_):
    return type(epoch(_))(tf.distribute.get_strategy(), Shuffling()).data_adapter


def distributed_dataset(_):
    return mirrored().experimental_distribute_dataset(tf.data.Dataset.range(2).batch(2))


def distributed_spec(_):
    return distributed_dataset(_).element_spec


# What is read, set or overridden on objects, which no import shows. Setting or overriding a name
# that has moved raises nothing, so only this table would tell.
ATTRIBUTES = [
    (
        "checkpoints.py",
        checkpoint_after_async_save,
        "_async_checkpointer _async_checkpointer_impl _checkpoint_options _kwargs _root _write "
        "_saver._graph_view.breadth_first_traversal _deferred_dependencies _trackable_children "
        "_serialize_to_tensors _restore_from_tensors _copy_trackable_to_cpu _track_trackable "
        "_handle_deferred_dependencies",
    ),
    (
        "checkpoints.py",
        async_saver,
        "_check_async_thread_error _join_async_save_thread _object_map save_counter sync",
    ),
    ("checkpoints.py", inner_checkpoint, "_saver._object_map"),
    ("tapes.py", tape, "_tape._tape"),
    ("tapes.py", graph, "_capture_helper _create_op_internal _function_captures"),
    ("tapes.py", lambda _: graph(_).outputs[0], "_id op._gradient_function"),
    ("tapes.py", masked_tensor, "_id"),
    ("models.py", masked_tensor, "_keras_mask"),
    ("models.py", lambda _: keras.activations.softmax(tf.ones([1, 2])), "_keras_logits"),
    ("models.py", lambda _: keras.layers.Dense(1), "_flatten_layers _losses"),
    ("metrics.py", trained_model, "_compile_metrics"),
    ("metrics.py", lambda _: keras.metrics.MeanAbsoluteError(), "_fn"),
    ("copies.py", graph, "_get_function _add_function_recursive _create_op_internal"),
    ("copies.py", lambda _: graph(_).outputs[0].op, "_add_control_input"),
    ("handles.py", lambda _: graph(_).outputs[0].op, "_id"),
    ("graphs.py", seeded_context, "config"),
    ("clusters.py", cluster_class, "stop schedule"),
    ("clusters.py", cluster_module, "Worker._process_closure"),
    ("clusters.py", seeded_context, "_handle executor"),
    ("graphs.py", distributed_spec, "_value_specs"),
    ("workers.py", epoch, "_distributed_dataset data_adapter._dataset"),
    (
        "epochs.py",
        epoch,
        "_get_iterator _enumerate_iterator _current_iterator _steps_seen _num_batches",
    ),
    ("epochs.py", array_adapter, "_inputs _shuffle"),
    ("epochs.py", py_dataset_adapter, "enqueuer py_dataset"),
    (
        "callbacks.py",
        lambda _: keras.callbacks.TensorBoard(),
        "_writers _close_writers _pop_writer _prev_summary_state _global_train_batch "
        "_global_test_batch",
    ),
    (
        "callbacks.py",
        lambda _: keras.callbacks.ModelCheckpoint("unused.keras"),
        "_batches_seen_since_last_saving _last_batch_seen _set_monitor_op _model",
    ),
    ("callbacks.py", lambda _: keras.callbacks.SwapEMAWeights(), "_ema_weights_in_model"),
    ("datasets.py", lambda _: tf.data.Dataset.range(1).shuffle(1), "_seed _seed2"),
    ("datasets.py", distributed_dataset, "_cloned_datasets _original_dataset"),
    ("workers.py", trained_model, "_distribute_strategy _initial_epoch _non_trainable_variables"),
    ("workers.py", lambda _: keras.callbacks.BackupAndRestore(str(_)), "_save_model"),
    ("workers.py", lambda _: keras.callbacks.CallbackList(), "_async_train"),
    ("graphs.py", graph, "outer_graph building_function _add_control_dependencies"),
    ("graphs.py", lambda _: graph(_).outputs[0], "op._is_stateful"),
    (
        "models.py",
        trained_model,
        "_aggregate_additional_loss _compile_config.config _compile_loss._flat_losses "
        "_symbolic_build _maybe_symbolic_build _get_metrics_result_or_logs _jit_compile "
        "_functional _call_has_training_arg _compute_loss",
    ),
    (
        "optimizers.py",
        lambda _: trained_model(_).optimizer,
        "_stateful_handle_finite_grads _stateful_handle_non_finite_grads _trainable_variables "
        "_distribution_strategy _all_reduce_sum_gradients _apply_weight_decay _use_weight_decay "
        "_var_key _lookup_dependency _learning_rate._value _learning_rate._constraint "
        "_clip_gradients _iterations",
    ),
    ("datasets.py", lambda _: tf.data.Dataset.range(1).batch(1), "_batch_size _input_dataset"),
    ("datasets.py", lambda _: tf.data.Dataset.range(1), "_inputs _functions"),
]


@pytest.mark.parametrize(
    ("module", "make", "attributes"), ATTRIBUTES, ids=[row[2].split()[0] for row in ATTRIBUTES]
)
def test_attributes_have_not_moved(module, make, attributes, tmp_path):
    owner = make(tmp_path)
    for attribute in attributes.split():
        try:
            operator.attrgetter(attribute)(owner)
        except AttributeError:
            pytest.fail(moved(f"{type(owner).__name__}.{attribute}", module))
