"""Starts a worker or a parameter server."""

import logging
import os

import tensorflow as tf

from tf_accum import native


def serve(resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None) -> None:
    """Runs this process as a worker or parameter server, with the op library loaded, until killed.

    TensorFlow's cluster ports have no authentication: whoever reaches one can run code as you.

    Args:
        resolver: The cluster, and this process's place in it. By default `TF_CONFIG` says.

    Example:
        TF_CONFIG='{"cluster": {...}, "task": {"type": "ps", "index": 0}}' \\
            python -c 'import tf_accum; tf_accum.serve()'
    """
    resolver = resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster, role, index = resolver.cluster_spec(), resolver.task_type, resolver.task_id
    if role not in ("worker", "ps") or role not in cluster.jobs:
        raise ValueError(
            f'serve needs a task of type "worker" or "ps" in the cluster, but this one is {role!r} '
            f"and the cluster has {cluster.jobs}. Set TF_CONFIG, or pass a resolver."
        )
    if index not in cluster.task_indices(role):
        raise ValueError(
            f"The cluster has {cluster.num_tasks(role)} of {role!r}, and no {index!r}."
        )
    tf.load_op_library(native.library_path())
    # Without this, a call to a process that has died waits for it instead of failing.
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")
    server = tf.distribute.Server(
        cluster, job_name=role, task_index=index, protocol=resolver.rpc_layer or "grpc"
    )
    logging.getLogger("tf_accum").warning(
        "tf_accum: %s %d listens on port %s of every interface in its network, with no "
        "authentication. Whoever reaches that port can run code as you.",
        role,
        index,
        cluster.task_address(role, index).rpartition(":")[2],
    )
    server.join()
