"""The private TensorFlow names behind a coordinator that need not wait for a paused worker.

TensorFlow's own waits for one, whoever has the work, in four ways:

- A tensor that was sent to a worker is freed by a call to that worker, which stays pending in the
  default executor. A thread waits for its executor whenever it swaps it, as `next(iterator)` and
  each scheduled function do. So here each thread has an executor of its own.
- A function that is traced or freed is announced to each process in turn, while Python's lock is
  held. Each save traces one. So here that news goes down a stream, which nobody waits for.
- An eager op becomes such a function when it is first used. So here ops run as they are.
- An error is raised only when all scheduled functions have ended. So here it is returned.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.eager import context, executor

from tf_accum.overrides import override, overriding

# ParameterServerStrategy turns it off. TensorFlow reads it anew for each call to another process.
_STREAMING = "TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"
_UNKNOWN_FUNCTION = "nor a name of a function registered"
# The seconds between tries on a worker that is catching up: a minute in all.
_DELAYS = [0.01] * 10 + [0.1] * 600


class _Executor(executor.Executor):
    def __init__(self, *, streams: bool) -> None:
        super().__init__(pywrap_tfe.TFE_NewExecutor(False, streams, 0))

    def __del__(self) -> None:
        """It is never freed, since its thread may use it even while Python shuts down."""


class _Process:
    """What holds for this whole process, from its first coordinator on."""

    def __init__(self) -> None:
        self._executors = weakref.WeakKeyDictionary[threading.Thread, _Executor]()
        self._streaming = _Executor(streams=True)
        self._lock = threading.RLock()
        self._older = set(context.context().list_function_names())
        override(context.context(), "remove_function", self._remove)
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)

    def own_executor(self) -> _Executor:
        """Gives this thread one for good, since swapping back would wait for the default."""
        thread = threading.current_thread()
        if thread not in self._executors:
            self._executors[thread] = context.context().executor = _Executor(streams=False)
        return self._executors[thread]

    def add(self, add_function: Callable[[Any], None], function: Any) -> None:
        # Under another job's device it is about to run there, where it must have arrived.
        job = context.context().device_spec.job
        runs_here = job in (None, context.get_server_def().job_name)
        with self._streamed() if runs_here else contextlib.nullcontext():
            add_function(function)

    def _remove(self, remove_function: Callable[[Any], None], name: str | bytes) -> None:
        # One from before the cluster is unknown to it, and that error would end the stream.
        if tf.compat.as_str(name) not in self._older:
            with self._streamed():
                remove_function(name)

    @contextlib.contextmanager
    def _streamed(self) -> Iterator[None]:
        """The other threads' own executors refuse to stream, and so their calls keep order."""
        own = self._executors.get(threading.current_thread())
        with self._lock:
            before, os.environ[_STREAMING] = os.environ.get(_STREAMING, "True"), "True"
            try:
                if own:
                    context.context().executor = self._streaming
                yield
            finally:
                os.environ[_STREAMING] = before
                if own:
                    context.context().executor = own


_process = functools.cache(_Process)


class Workers:
    """Runs functions on a ParameterServerStrategy's workers, and again if a worker dies."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._cluster = self._coordinator._cluster
        # It would wait for a dead worker. Its threads are daemons, and last as the strategy does.
        self._cluster.stop = lambda: None
        self.count = len(self._cluster.workers)
        hosts = tf.config.list_logical_devices("CPU")
        self._servers = [each.name for each in hosts if each.name.startswith("/job:ps/")]
        self._reporting = threading.Lock()
        _process().own_executor()
        for worker in self._cluster.workers:
            if "_process_closure" not in vars(worker):
                override(worker, "_process_closure", functools.partial(_apart, worker))

    @contextlib.contextmanager
    def not_waited_for(self) -> Iterator[None]:
        """Meanwhile this thread may read data, trace and save while a worker is paused."""
        process, own = _process(), context.context()
        process.own_executor()
        adds = {
            name: functools.partial(process.add, getattr(own, name))
            for name in ("add_c_function", "add_function_def")
        }
        with overriding(own, **adds):
            yield

    def start(self, function: Any, arguments: Any, report: Callable[[Any], None]) -> None:
        """Has another thread call `report` with the results as arrays, or with the error.

        The function may run more than once.
        """
        cancellable = self._cluster.closure_queue._cancellation_mgr.get_cancelable_function(
            function
        )
        errors: list[Exception] = []

        def run() -> Any:
            try:
                return self._patiently(lambda: cancellable(*arguments))
            except tf.errors.OpError as error:
                if cluster_coordinator._is_worker_failure(error):
                    raise
                if cluster_coordinator._is_ps_failure(error):
                    raise
                errors.append(error)
                return ()
            finally:
                _process().own_executor().clear_error()  # Or the next swap would repeat it.

        def wait() -> None:
            try:
                results = remote.fetch()
            except Exception as error:
                self._report_failure(error, report)
            else:
                report(errors[0] if errors else results)

        remote = self._cluster.schedule(run, (), {})
        threading.Thread(target=wait, daemon=True).start()

    def _patiently(self, call: Callable[[], Any]) -> Any:
        for delay in _DELAYS:
            try:
                return call()
            except tf.errors.NotFoundError as error:
                # The call has overtaken the stream that brings its function.
                if _UNKNOWN_FUNCTION not in error.message:
                    raise
            except tf.errors.UnavailableError as error:
                # A worker that wakes after a minute finds that its connections have timed out.
                # TensorFlow blames the servers, and gives them up the third time.
                if not (cluster_coordinator._is_ps_failure(error) and self._servers_answer()):
                    raise
            time.sleep(delay)
        return call()

    def _servers_answer(self) -> bool:
        try:
            for device in self._servers:
                with tf.device(device):
                    tf.raw_ops.NoOp()
        except tf.errors.OpError:
            return False
        return True

    def _report_failure(self, error: Exception, report: Callable[[Any], None]) -> None:
        """Reports the cluster's first failure before its echoes, of which `error` may be one."""
        with self._reporting:
            try:
                self._coordinator.join()
            except Exception as first:
                error = first
            report(error)


def _apart(worker: Any, process_closure: Callable[[Any], None], closure: Any) -> None:
    worker.executor = _process().own_executor()
    process_closure(closure)
