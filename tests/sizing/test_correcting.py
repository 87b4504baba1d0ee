"""Memory that no graph shows is learned from real steps, on a fake GPU."""

import keras
import pytest

import tf_accum
from tests.sizing.rigs import MIB, Trapped, assert_fit_alike, network, said, size_of, twins, wide
from tests.split.test_inner_graphs import Own
from tests.support import regression

X, Y = regression(96)


def on(gpu, *more, make=wide):
    return lambda ours: make(*(f() for f in more), Trapped(gpu if ours else None))


def test_a_step_that_passes_the_limit_gets_a_smaller_size(gpu, caplog):
    gpu.bytes_of = lambda shape: 5 * MIB * int(shape[0])
    pair = twins(on(gpu), memory_limit="24MiB")
    assert_fit_alike(pair, X, Y, batch_size=48, epochs=3)
    assert (gpu.seen[0], size_of(pair[0]), gpu.failures) == (16, 3, 0)
    assert "times the prediction" in said(caplog)[-1]


def test_measuring_ends_once_a_step_has_kept_to_the_limit(gpu):
    model, _ = twins(on(gpu), memory_limit="24MiB")
    model.fit(X, Y, batch_size=48, epochs=4, verbose=0)
    assert (gpu.resets, size_of(model)) == (1, 16)


@pytest.mark.parametrize("step", [0, 1])
def test_a_passing_spike_changes_nothing(step, gpu):
    """Autotuning takes what is free, in the first step."""
    gpu.bytes_of = lambda _: 900 * MIB * (len(gpu.seen) == 3 * step + 1)
    model, _ = twins(on(gpu), memory_limit="24MiB")
    model.fit(X, Y, batch_size=48, epochs=3, verbose=0)
    assert set(gpu.seen) == {16} and gpu.highest == 900 * MIB


@pytest.mark.parametrize(("workspace", "is_excused"), [(None, True), ("100", False)])
def test_a_convolutions_workspace_is_not_need(workspace, is_excused, gpu, monkeypatch):
    if workspace:
        monkeypatch.setenv("TF_CUDNN_WORKSPACE_LIMIT_IN_MB", workspace)
    gpu.bytes_of = lambda _: 900 * MIB
    layers = keras.layers
    more = lambda: layers.Reshape([5, 1]), lambda: layers.Conv1D(1, 1), layers.Flatten
    model, _ = twins(on(gpu, *more), memory_limit="24MiB")
    model.fit(X, Y, batch_size=48, epochs=2, verbose=0)
    assert (set(gpu.seen) == {16}) == is_excused


def test_memory_that_a_smaller_size_does_not_save_is_left_alone(gpu):
    gpu.bytes_of = lambda _: 40 * MIB
    model, _ = twins(on(gpu), memory_limit="24MiB")
    model.fit(X, Y, batch_size=48, epochs=5, verbose=0)
    assert min(gpu.seen) < 16 == size_of(model) == gpu.seen[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "sizes"), [(14, [1, 4, 8]), (500, [1, 4, 16, 48])])
def test_a_step_with_no_one_graph_grows_from_one_row_and_stays_within_the_limit(limit, sizes, gpu):
    make = on(gpu, make=lambda *middle: network(*middle, kind=Own))
    pair = twins(make, mode="eager", compiling=lambda _: {}, memory_limit=f"{limit}MiB")
    assert_fit_alike(pair, X, Y, batch_size=48, epochs=3)
    assert list(dict.fromkeys(gpu.seen)) == sizes and gpu.highest <= limit * MIB
    assert "follows real steps" in tf_accum.explain(pair[0])
