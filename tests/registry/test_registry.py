import itertools

import pytest
import tensorflow as tf

import tf_accum
from tf_accum import ComponentSpec, Registry, VariableStore, Workspace

SPEC = ComponentSpec(name="stage", builder="some.module.ScaleBuilder")


def make(name, beats="", builder="Scale"):
    methods = {
        "supports": lambda self, spec, normalized: normalized == builder,
        "preferred_to": lambda self, other: type(other).__name__ in beats,
        "initialize": lambda self, spec, variables, workspace: None,
        "evaluate": lambda self, state, inputs, trace=None: inputs,
    }
    return type(name, (tf_accum.Component,), methods)


def in_every_order(*classes):
    for order in itertools.permutations(classes):
        registry = Registry()
        for cls in order:
            assert registry.register(cls) is cls
        yield registry


@pytest.mark.parametrize(
    ("builder", "expected"),
    [("a.b.FooBuilder", "Foo"), ("FooBuilderBuilder", "FooBuilder"), ("BuilderFoo", "BuilderFoo")],
)
def test_normalized_builder_name(builder, expected):
    assert ComponentSpec("stage", builder).normalized_builder_name == expected


def test_the_supporter_preferred_to_all_wins():
    classes = make("A", "BC"), make("B"), make("C"), make("D", "ABC", builder="Other")
    for registry in in_every_order(*classes):
        assert registry.select(SPEC) == "A"
        assert registry.select(SPEC, force="C") == "C"
    assert registry.explain(SPEC).splitlines() == [
        "stage: A",
        "  not B: A is preferred",
        "  not C: A is preferred",
        "  not D: it does not support this spec",
    ]


@pytest.mark.parametrize(
    "claims",
    [("C", "C", ""), ("BC", "AC", ""), ("B", "C", "A"), ("BC", "", "A"), ("B", "C", "")],
    ids=["tie", "both", "cycle", "disputed", "not transitive"],
)
def test_no_clear_winner_names_them(claims):
    for registry in in_every_order(*map(make, "ABC", claims)):
        with pytest.raises(
            tf.errors.FailedPreconditionError, match=r"(?s)A claims.*B claims.*C cl"
        ):
            registry.select(SPEC)


def test_no_supporter():
    with pytest.raises(tf.errors.NotFoundError, match="'stage'"):
        Registry().select(SPEC)
    with pytest.raises(tf.errors.NotFoundError, match="FusedAdam: it is for the Update stage"):
        tf_accum.default_registry.select(SPEC)


def test_registration_is_checked():
    registry = Registry()
    registry.register(make("A"))
    with pytest.raises(ValueError, match="A is already registered"):
        registry.register(make("A"))
    with pytest.raises(TypeError, match="subclass of Component"):
        registry.register(int)
    with pytest.raises(TypeError, match="evaluate, initialize, preferred_to, supports"):
        registry.register(tf_accum.Component)
    with pytest.raises(tf.errors.NotFoundError, match=r"'B'. Registered: A\."):
        registry.create("B")
    registry.copy().register(make("B"))
    assert registry.names() == ["A"]


def test_a_variable_store_serves_memory_and_checkpoints(tmp_path):
    path = tf.train.Checkpoint(layer={"bias": tf.Variable([1.0, 2.0])}).write(str(tmp_path / "c"))
    for store in (
        VariableStore.from_checkpoint(path),
        VariableStore({"layer/bias": tf.range(1.0, 3)}),
    ):
        assert store.lookup("layer/bias").numpy().tolist() == [1, 2]
        with pytest.raises(tf.errors.NotFoundError, match=r"'kernel'.*layer/bias"):
            store.lookup("kernel")


def test_a_workspace_shares_state_by_name_and_scratch_by_type():
    workspace = Workspace()
    workspace.declare("first", 1)
    later = workspace.branch()
    later.declare("second", 2)
    assert later.lookup("first") == 1
    assert later.scratch(list) is workspace.scratch(list) is not workspace.scratch(dict)
    with pytest.raises(tf.errors.AlreadyExistsError, match="first"):
        workspace.declare("first", 3)
    with pytest.raises(tf.errors.NotFoundError, match=r"second.*first"):
        workspace.lookup("second")
