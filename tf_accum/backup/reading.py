"""Keeps a log of how Keras has read some data, so that a resumed run can do the same again."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_accum.backup import python_state
from tf_accum.backup.source import Source
from tf_accum.frameworks.keras3 import epochs
from tf_accum.overrides import overriding
from tf_accum.resuming.shuffles import Shuffles

# The kinds of event: the data is told that an epoch begins or ends; a pass is opened, or read from.
BEGIN, END, OPEN, READ = "begin", "end", "open", "read"


class Reading:
    """Stands between Keras's loop and one `Source`, until `stack` ends.

    Attributes:
        events: Each has its "kind", and the number of "batches" that it reads. It has the state
            before it of the generators that it has "drawn" from, and of those "numbers" in a
            PyDataset that have changed. One that begins a pass has the shuffles' "counts" too.
        can_be_saved: Whether an iterator of the data can.
        current: What Keras reads the latest pass from.
        is_within_pass: Whether the latest pass has been read from.
        steps: Those of the running epoch so far.
        known_draws: Names in the `python_state` that reading changes, though it may not have yet.
    """

    def __init__(
        self,
        source: Source,
        shuffles: Shuffles,
        make_pass: Callable[[Any], Any] | None,
        stack: contextlib.ExitStack,
    ) -> None:
        """`make_pass` wraps each iterator of `source.iterated`. Without it, Keras gets its own."""
        self.source, self._make_pass = source, make_pass
        self.events: list[dict[str, Any]] = []
        self.shuffles, self.can_be_saved = shuffles, False
        self.iterator: Any = None
        self.current: Any = None
        self.known_draws = set[str]()
        self.steps = self._steps_to_skip = 0
        self._is_muted = self._has_opened = self.is_within_pass = self._has_ever_read = False
        self._before_reading: python_state.States = {}
        self._first_numbers = python_state.numbers(source.py_dataset)
        adapter = source.epoch.data_adapter
        self._hooks = {BEGIN: adapter.on_epoch_begin, END: adapter.on_epoch_end}
        interception = epochs.intercepting(
            source.epoch,
            open_pass=self._open,
            run_epoch=self._run_epoch,
            begin=lambda: self._call_hook(BEGIN),
            end=lambda: self._call_hook(END),
        )
        stack.enter_context(interception)

    def peek(self, *, reads: bool) -> None:
        """Does to the data what Keras does when it takes a batch to build the model with."""
        with epochs.without_workers(self.source.epoch):
            self._call_hook(BEGIN)
        if epochs.opens_a_pass(self.source.epoch):
            self._open(is_dropped=True)
        if reads:
            self._note_reads(1)
            next(self.current, None)

    # In the place of Keras's methods.

    def _call_hook(self, kind: str) -> None:
        if self._is_muted:
            return
        py_dataset = self.source.py_dataset
        before = python_state.capture(py_dataset) if self.source.has_hooks else {}
        event = self._add(kind)
        self._hooks[kind]()
        event["drawn"] = python_state.changed(before, py_dataset)

    def _open(self, *, is_dropped: bool = False) -> Any:
        if not self._is_muted:
            self._note_counts(self._add(OPEN))
            self.open_pass(is_plain=is_dropped)
        return self.current

    def _run_epoch(self, original: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        steps, self.steps, self._steps_to_skip = original(), self._steps_to_skip, 0
        with overriding(self, _is_muted=True):
            collections.deque(itertools.islice(steps, self.steps), maxlen=0)
        for step in steps:
            self._note_reads(self.source.epoch.steps_per_execution)
            self.steps += 1
            yield step

    def open_pass(self, *, is_plain: bool = False) -> None:
        source, self.is_within_pass = self.source, False
        is_plain = is_plain or self._make_pass is not None or not source.is_shared_out
        self.iterator = iter(source.iterated if is_plain else source.data)
        self.current = self._make_pass(self.iterator) if self._make_pass else self.iterator
        if is_plain and not self._has_opened:
            self.can_be_saved = source.can_be_saved(self.iterator)
        self._has_opened = True

    # The log.

    def _add(self, kind: str) -> dict[str, Any]:
        self._note_draws()
        self._before_reading = {}
        self.events.append(
            {"kind": kind, "batches": 0, "drawn": {}, "numbers": self.changed_numbers()}
        )
        return self.events[-1]

    def changed_numbers(self) -> python_state.States:
        """Those of a PyDataset. A callback may have set them, and no replay would."""
        numbers = python_state.numbers(self.source.py_dataset).items()
        return {name: x for name, x in numbers if x != self._first_numbers.get(name)}

    def _note_reads(self, batches: int) -> None:
        if self.events[-1]["kind"] != READ:
            event = self._add(READ)
            if not self.is_within_pass:
                self._note_counts(event)  # A shuffle behind another takes its seeds only now.
            # While batches are being read ahead, the generators' state fits no one place.
            if not self.can_be_saved and not (self.is_within_pass and self.source.reads_ahead):
                self._before_reading = python_state.capture(self.source.py_dataset)
        self.events[-1]["batches"] += batches
        self.is_within_pass = self._has_ever_read = True

    def _note_counts(self, event: dict[str, Any]) -> None:
        """Validation or a callback may make iterators of the same shuffles in between."""
        if not (self.can_be_saved and self._has_ever_read):
            event["counts"] = self.shuffles.counts()

    def _note_draws(self) -> None:
        if self._before_reading:
            drawn = python_state.changed(self._before_reading, self.source.py_dataset)
            self.events[-1]["drawn"] = drawn

    def generators_in_use(self) -> set[str]:
        """The names in the `python_state` that another thread may draw from at any moment."""
        is_open = self.is_within_pass and epochs.counters_of(self.source.epoch)["is_open"]
        if not (is_open and self.source.reads_ahead):
            return set()
        in_pass = itertools.takewhile(lambda event: event["kind"] != OPEN, reversed(self.export()))
        return self.known_draws.union(*(x["drawn"] for x in in_pass if x["kind"] == READ))

    def export(self) -> list[dict[str, Any]]:
        self._note_draws()
        return self.events

    # Resuming.

    def replay(self, events: list[dict[str, Any]], *, reads: bool) -> set[str]:
        """Does what the log says. Unless it `reads`, that is only to tell the data of the epochs.

        Returns:
            The names in the `python_state` that reading the open pass has changed.
        """
        self._has_ever_read, self.can_be_saved = True, not reads
        source, first = self.source, self._first_to_read(events) if reads else len(events)
        self.events, self._has_opened, drawing = events, not reads, set[str]()
        for index, event in enumerate(events):
            python_state.restore(event["drawn"] | event["numbers"], source.py_dataset)
            if index >= first:
                self.shuffles.set_counts(event.get("counts", []))
            if (kind := event["kind"]) in self._hooks:
                is_idle = kind == BEGIN and index < first
                with epochs.without_workers(source.epoch) if is_idle else contextlib.nullcontext():
                    self._hooks[kind]()
            elif index >= first and kind == OPEN:
                self.open_pass()
                drawing = set()
            elif index >= first:
                drawing |= self._read_again(event["batches"])
        return drawing

    def _read_again(self, batches: int) -> set[str]:
        before, self.is_within_pass = python_state.capture(), True
        try:
            for _ in range(batches):
                next(self.current)
        except (StopIteration, tf.errors.OutOfRangeError):
            self.is_within_pass = False
            return set()
        return self.known_draws.union(python_state.changed(before))

    def _first_to_read(self, events: list[dict[str, Any]]) -> int:
        """A PyDataset's earlier passes need not be loaded, as the log has what they drew."""
        first = opened = 0
        for index, event in enumerate(events if self.source.py_dataset is not None else ()):
            opened = index if event["kind"] == OPEN else opened
            first = opened if event["kind"] == READ else first
        return first

    def read_first_batch_again(self) -> None:
        for event in self.events:
            self.shuffles.set_counts(event.get("counts", []))
            if event["kind"] == OPEN:
                self.open_pass()
            elif event["kind"] == READ:
                next(self.current, None)
                return

    def mute(self) -> None:
        """Until `rejoin`: what Keras does before the first epoch is in the log already."""
        self._is_muted = True

    def rejoin(self, counters: dict[str, Any], steps: int) -> None:
        """Has Keras's next epoch go on after that many steps."""
        epochs.set_counters(self.source.epoch, counters, self.current, steps)
        self._is_muted, self._steps_to_skip = False, steps
