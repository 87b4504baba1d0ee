import uuid

import pytest
import tensorflow as tf

from tests.ops.harness import Accumulator


@pytest.fixture
def name():
    return uuid.uuid4().hex


def test_unnamed_accumulators_share_nothing():
    first, second = Accumulator([[]]), Accumulator([[]])
    first.apply([1.0])
    assert second.counters()["count"] == 0


def test_a_name_is_shared_within_its_container(name):
    Accumulator([[2]], shared_name=name).apply([[1.0, 2.0]])
    assert Accumulator([[None]], shared_name=name).counters()["count"] == 1
    assert Accumulator([[2]], shared_name=name, container="other").counters()["count"] == 0


@pytest.mark.parametrize("owner, counts", [("node", [1, 2]), ("handle", [1, 1])])
def test_the_owner_decides_whether_state_outlives_a_run(owner, counts):
    with tf.Graph().as_default():
        first, second = (Accumulator([[]], owner=owner).apply([1.0]).count for _ in range(2))
        with tf.compat.v1.Session() as session:
            assert [session.run(first), session.run(first)] == counts
            assert session.run(second) == 1
        with tf.compat.v1.Session() as session:
            assert session.run(first) == 1


@pytest.mark.parametrize(
    "other, message",
    [
        (dict(shapes=[[3]]), r"float32 \[2\] as tensor 0, but this one has float32 \[3\]"),
        (dict(shapes=[None], dtypes=tf.float16), "but this one has float16 <unknown>"),
        (dict(shapes=[[2], [2]]), "1 tensors, but this one has 2"),
        (dict(shapes=[[2]], reduction="SUM"), "reduction MEAN, but this one has SUM"),
    ],
)
def test_a_name_belongs_to_one_kind_of_accumulator(name, other, message):
    with Accumulator([[2]], shared_name=name).refuses(f"shared_name '{name}'.*{message}"):
        Accumulator(**other, shared_name=name)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(shapes=[[]], dtypes=tf.int32), r"dtypes\[0\] must be float16.*but is int32"),
        (dict(shapes=[[]], dtypes=[tf.float32] * 2), "one length, but have 2, 1 and 0"),
        (dict(shapes=[[]], labels=["a", "b"]), "one length, but have 1, 1 and 2"),
        (dict(shapes=[[]], reduction="MAX"), "reduction.*MAX"),
        (dict(shapes=[[]], owner="nobody"), "owner.*nobody"),
        (dict(shapes=[[]], shared_name="_x"), "shared_name cannot start with '_'"),
        (dict(shapes=[[]], shared_name="x", container="a b"), "container contains invalid"),
    ],
)
def test_bad_attributes_are_refused(arguments, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        Accumulator(**arguments)


def test_a_destroyed_accumulator_is_not_found(name):
    accumulator = Accumulator([[]], shared_name=name)
    tf.raw_ops.DestroyResourceOp(resource=accumulator.handle, ignore_lookup_error=False)
    with pytest.raises(tf.errors.NotFoundError, match=name):
        accumulator.apply([1.0])
