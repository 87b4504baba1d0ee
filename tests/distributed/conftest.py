from tests.distributed.pauses import lend  # noqa: F401
