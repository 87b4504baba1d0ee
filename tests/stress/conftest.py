from tests.distributed.pauses import lend  # noqa: F401
from tests.ops.conftest import on_cpu  # noqa: F401
