"""The private TensorFlow names behind a coordinator that need not wait for a paused worker.

TensorFlow's own waits for one, whoever has the work, in four ways:

- A tensor that was sent to a worker is freed by a call to that worker, which stays pending in the
  default executor. A thread waits for its executor whenever it swaps it, as `next(iterator)` and
  each scheduled function do. So here each thread has an executor of its own.
- A function that is traced or freed is announced to each process in turn, while Python's lock is
  held. Only patching TensorFlow would avoid that, so a coordinator traces all that it can at first.
- An eager op becomes such a function when it is first used. So in `train` ops run as they are.
- An error is raised only when all scheduled functions have ended. So here it is returned.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute.coordinator import cluster_coordinator
from tensorflow.python.eager import context, executor

from tf_accum.overrides import Shared, override

# The seconds between tries on a worker that is catching up: a minute in all.
_DELAYS = [0.01] * 10 + [0.1] * 600


class _Executor(executor.Executor):
    def __init__(self) -> None:
        super().__init__(pywrap_tfe.TFE_NewExecutor(False, False, 0))

    def __del__(self) -> None:
        """It is never freed, since its thread may use it even while Python shuts down."""


_executors = weakref.WeakKeyDictionary[threading.Thread, _Executor]()


def _own_executor() -> _Executor:
    """Gives this thread one for good, since swapping back would wait for the default."""
    thread = threading.current_thread()
    if thread not in _executors:
        _executors[thread] = context.context().executor = _Executor()
    return _executors[thread]


@contextlib.contextmanager
def _ops_as_they_are() -> Iterator[None]:
    handle = context.context()._handle
    pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(handle, False)
    try:
        yield
    finally:
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(handle, True)


_without_announcing_ops = Shared(_ops_as_they_are)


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
        _own_executor()
        for worker in self._cluster.workers:
            if "_process_closure" not in vars(worker):
                override(worker, "_process_closure", functools.partial(_apart, worker))

    @contextlib.contextmanager
    def not_waited_for(self) -> Iterator[None]:
        """Meanwhile this thread may do anything but trace while a worker is paused."""
        _own_executor()
        with _without_announcing_ops():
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
                _own_executor().clear_error()  # Or the next swap would repeat it.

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
    worker.executor = _own_executor()
    process_closure(closure)
