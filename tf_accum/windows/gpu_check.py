"""Compares a GPU's kernels with the CPU's before they are trusted."""

import functools
import warnings

import numpy as np
import tensorflow as tf

from tf_accum import native
from tf_accum.gradients import values_of
from tf_accum.internals import graphs
from tf_accum.native import build
from tf_accum.registry import ComponentSpec
from tf_accum.windows.native import NativeWindow, batch_arguments, host_of
from tf_accum.windows.stored import DTYPES
from tf_accum.windows.window import MicroBatch

# A scalar, a size that leaves a tail after vector loads, one of several chunks, and a table.
_SHAPES: tuple[list[int], ...] = ([], [1027], [300, 257], [50, 6])
_OLD_DRIVER = (
    " The driver is older than the toolkit that built them. Upgrade it; or set NVCC to the nvcc of "
    "CUDA 12, and delete libtf_accum-cuda-*.so from the cache that `tf-accum info` names."
)


@functools.cache
def objection(device: str) -> str | None:
    """Why the library's kernels cannot serve on `device`, after a warning; or None."""
    if not native.has_gpu_kernels():
        build.warn_of_cpu_library()
        return "the op library was built without CUDA"
    try:
        with tf.init_scope(), graphs.eager_mode():
            pairs = zip(_exercise(device), _exercise(host_of(device)), strict=True)
            agree = all(
                np.allclose(a, b, rtol=tolerance, atol=1e-6) for (a, tolerance), (b, _) in pairs
            )
        problem = None if agree else "its results differ from the CPU's"
    except (tf.errors.OpError, ValueError) as error:
        problem = str(error)
    if problem is None:
        return None
    warnings.warn(
        f"tf_accum's kernels failed their self-check on {device}: {problem}. The portable "
        f"component is used there instead.{_OLD_DRIVER if 'InsufficientDriver' in problem else ''}",
        RuntimeWarning,
        stacklevel=2,
    )
    return "its kernels failed their self-check on this GPU"


def _exercise(device: str) -> list[tuple[np.ndarray, float]]:
    """Returns each result, with the relative error that its dtype allows."""
    results = []
    for dtype in DTYPES:
        random = np.random.default_rng(0)
        specs = tuple(tf.TensorSpec(shape, dtype) for shape in _SHAPES)
        with tf.device(device):
            window = NativeWindow(ComponentSpec("check", "", tensors=specs, device=device))
            dense = [tf.cast(random.normal(size=shape), dtype) for shape in _SHAPES[:-1]]
            rows = tf.cast(random.normal(size=[4, 6]), dtype)
            batch = MicroBatch([*dense, tf.IndexedSlices(rows, tf.constant([7, 49, 7, 0]))], 3.0)
            found = [window.add(batch._replace(weight=0.5, measure=True)).squared_norm]
            window.add(batch)
            found += map(values_of, window.take(None, None, 0.0).grads)
            if dtype.size >= 4:
                found += _update(window, specs, batch)
        tolerance = 1e-4 if dtype.size >= 4 else 1e-2
        results += [(tf.cast(tensor, tf.float64).numpy(), tolerance) for tensor in found]
    return results


def _update(
    window: NativeWindow, specs: tuple[tf.TensorSpec, ...], batch: MicroBatch
) -> list[tf.Variable]:
    state = [graphs.local_variable(tf.ones(s.shape, s.dtype), s.dtype) for s in specs * 4]
    window.add(batch)
    native.raw_ops.AccumulatorUpdate(
        handle=window.handle,
        **batch_arguments(batch),
        steps=2,
        weight_per_update=np.inf,
        variables=[variable.handle for variable in state[: len(specs)]],
        slots=[variable.handle for variable in state[len(specs) :]],
        iteration=1,
        learning_rate=0.1,
        loss_scale=2.0,
        hyperparameters=[0.9, 0.999, 1e-7, 0.01, 100.0, 0.5, 0],
        rule="adam",
        decay=[True] * len(specs),
        clip="global_norm",
        average=True,
    )
    return state
