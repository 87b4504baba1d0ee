from tests.ops.conftest import on_cpu  # noqa: F401
