"""Runs the demo on a cluster of local processes, out of the network's reach."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence

from tf_accum import native
from tf_accum.cli import local_cluster, private_network
from tf_accum.cli.local_cluster import LocalCluster

OPEN_PORTS = "--open-ports-to-anyone"


def can_be_private(*, may_open_ports: bool) -> bool:
    """Raises if it cannot, and the user has not allowed for that."""
    if (why := private_network.why_impossible()) is None:
        return True
    risk = (
        "TensorFlow's servers listen on every interface, and whoever reaches one can run code as "
        f"you. No network namespace can be made to hold them ({why})."
    )
    if not may_open_ports:
        raise RuntimeError(f"{risk} Use --strategy mirrored; or, behind a firewall, {OPEN_PORTS}.")
    print(f"tf-accum: {risk}", file=sys.stderr)
    return False


def run_privately(argv: Sequence[str]) -> None:
    """Has a process in a new namespace call `run`. The data must be prepared by now."""
    command = *private_network.PREFIX, *local_cluster.PREFIX, "tf_accum", *argv, "--as=launcher"
    # It has been checked here. In a user namespace, root's files look like a stranger's.
    environment = {**os.environ, "TF_ACCUM_LIBRARY": native.library_path()}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as launcher:
        if status := launcher.wait():
            raise RuntimeError(f"The cluster has ended with status {status}.")


def run(kind: str, argv: Sequence[str]) -> None:
    """Starts the cluster's processes, and waits for the chief."""
    command = ["tf_accum", *argv, "--as=task"]
    with LocalCluster(worker=2, **({"ps": 2, "chief": 1} if kind == "ps" else {})) as cluster:
        for role, addresses in cluster.addresses.items():
            for index in range(len(addresses)):
                cluster.start(role, index, *([] if kind == "ps" and role != "chief" else command))
        leader = cluster.processes["chief" if kind == "ps" else "worker", 0]
        while leader.poll() != 0:
            for (role, index), process in cluster.processes.items():
                if process.poll():
                    raise RuntimeError(f"{role} {index} ended with status {process.returncode}.")
            time.sleep(0.2)
