import pytest

from tests.sizing.rigs import FakeGpu
from tf_accum.runtime import meters


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """Every run takes as long as any other, so that a busy machine changes no choice."""
    monkeypatch.setattr(meters, "_seconds", lambda run: (run(), 0.001)[1])


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)
