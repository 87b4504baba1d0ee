"""A cluster of processes on this machine.

They call each other on loopback addresses, but listen on all: see `private_network`.
"""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from typing import Any

import tensorflow as tf

import tf_accum

# Runs the module that follows, until its standard input closes.
PREFIX = sys.executable, "-m", "tf_accum.cli.local_cluster"


class LocalCluster(contextlib.AbstractContextManager["LocalCluster"]):
    """Its processes end when the `with` block does, or when this process dies.

    Example:
        >>> with LocalCluster(worker=2, ps=1) as cluster:
        ...     cluster.start_all()
        ...     strategy = tf.distribute.ParameterServerStrategy(cluster.resolver())
    """

    def __init__(self, **counts: int) -> None:
        with contextlib.ExitStack() as held:
            self.addresses = {
                role: [_free_address(held) for _ in range(count)] for role, count in counts.items()
            }
        self.processes: dict[tuple[str, int], subprocess.Popen[Any]] = {}

    def start(self, role: str, index: int, *command: str, **options: Any) -> subprocess.Popen[Any]:
        """Runs `python -m command...` as that task, or `tf_accum.serve()` if there is none."""
        self.processes[role, index] = subprocess.Popen(
            [*PREFIX, *command],
            env={**os.environ, **self.variables(role, index)},
            stdin=subprocess.PIPE,
            **options,
        )
        return self.processes[role, index]

    def variables(self, role: str, index: int) -> dict[str, str]:
        """The environment variables that make a process that task."""
        config = {"cluster": self.addresses, "task": {"type": role, "index": index}}
        return {"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"}

    def start_all(self, *command: str, **options: Any) -> list[subprocess.Popen[Any]]:
        return [
            self.start(role, index, *command, **options)
            for role, addresses in self.addresses.items()
            for index in range(len(addresses))
        ]

    def kill(self, role: str, index: int) -> None:
        with self.processes.pop((role, index)) as process:
            process.kill()

    def resolver(self) -> tf.distribute.cluster_resolver.ClusterResolver:
        """For a coordinator in this process."""
        spec = tf.train.ClusterSpec(self.addresses)
        return tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")

    def __exit__(self, *_: Any) -> None:
        for role, index in list(self.processes):
            self.kill(role, index)


def _free_address(held: contextlib.ExitStack) -> str:
    listener = held.enter_context(socket.socket())
    listener.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _end_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the pipe closes.
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.argv.pop(0)
    if sys.argv:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        tf_accum.serve()
