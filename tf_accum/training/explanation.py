"""Says in words how a model's batches run, and why."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_accum import memory
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.schedule.findings import Findings
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.training.accumulation import Settings
from tf_accum.training.plans.plan import Batch
from tf_accum.training.sizing.fits import Fit
from tf_accum.training.sizing.shapes import Shape

_MOST_NAMED = 5
TITLES = {"train_step": "Training", "test_step": "Evaluation", "predict_step": "Prediction"}


@dataclasses.dataclass(frozen=True)
class Choice:
    """The plan of one of a model's steps, as of its latest trace.

    Attributes:
        plan: The component's name.
        rows: The batch's on one replica, if the trace knew them.
        causes: What speaks against one pass.
        splitter: Has since noted what gets the whole batch, if it has split the layers' calls.
        findings: Those of the schedule, if the compiler has taken the step.
        has_window: Whether the micro-batches' gradients gather in a window.
    """

    plan: str
    is_forced: bool
    rows: int | None
    causes: Sequence[Cause]
    splitter: Splitter | None
    findings: Findings | None = None
    has_window: bool = False

    @classmethod
    def of(
        cls, plan: str, is_forced: bool, rows: int | None, causes: Any, batch: Batch
    ) -> "Choice":
        """Once the plan has run."""
        findings = batch.compiled.findings if batch.compiled else None
        has_window = batch.compiled.has_window if batch.compiled else plan != "TwoPasses"
        return cls(plan, is_forced, rows, causes, batch.splitter, findings, has_window)

    @property
    def schedules(self) -> Mapping[str, Findings]:
        """By what was compiled: the step, or the calls of some layers."""
        if self.findings:
            return {"the step": self.findings}
        return self.splitter.findings if self.splitter else {}

    @property
    def is_staged(self) -> bool:
        return any(each.kept for each in self.schedules.values())


def describe(settings: Settings, choices: dict[str, Choice]) -> str:
    """`choices` are by the names of the steps."""
    size = settings.micro_batch_size
    lines = [_window(settings)] if settings.size.steps != 1 else []
    if not isinstance(size, int):
        lines.append("Each batch runs as it is given (WholeBatch): there is no micro_batch_size.")
        causes = [cause for each in choices.values() for cause in each.causes if cause.is_certain]
        return "\n".join(lines + [f"Not exact: {_listed(causes)}."] * bool(causes))
    if not choices:
        lines.append(f"Batches will run in micro-batches of {size:,}. The first decides the plan.")
    for name, title in TITLES.items():
        if name in choices:
            lines += _choice(title, choices[name], size)
    return "\n".join([*lines, f"Why {size:,}: it is the micro_batch_size that was given."])


def describe_automatic(
    settings: Settings,
    latest: Mapping[str, tuple[Shape, Fit] | None],
    choices: Mapping[tuple[str, Any], Choice],
    trims: Callable[[str], bool],
) -> str:
    """`latest` has each step's batch, and `choices` the plan of each step and variant."""
    lines = [_window(settings)] if settings.size.steps != 1 else []
    if not any(latest.values()):
        lines.append("The first batch will decide the size of micro-batches, and the plan.")
    for name, (shape, fit) in ((name, each) for name, each in latest.items() if each):
        choice, is_trimmed = choices.get((name, fit.way.variant)), trims(name)
        size = _size(shape, fit, is_trimmed)
        if size and choice and not is_trimmed:
            lines += _choice(TITLES[name], dataclasses.replace(choice, rows=shape.rows), size)
        else:
            plan = f" ({choice.plan})" if choice else ""
            lines.append(f"{_how(name, shape, fit, is_trimmed)}{plan}.")
        lines.append(f"  Why {f'{size:,}' if size else 'whole'}: {fit.reason}.")
    return "\n".join(lines)


def in_one_line(name: str, shape: Shape, fit: Fit, is_trimmed: bool) -> str:
    return f"{_how(name, shape, fit, is_trimmed)}: {fit.reason}."


def _size(shape: Shape, fit: Fit, is_trimmed: bool) -> int | None:
    """None if the batch runs whole, as a trimmed one never does."""
    return (fit.way.size or shape.rows) if is_trimmed else fit.way.size


def _how(name: str, shape: Shape, fit: Fit, is_trimmed: bool) -> str:
    size = _size(shape, fit, is_trimmed)
    how = "whole" if size is None else f"in micro-batches of {size:,}"
    if is_trimmed:
        how = f"in micro-batches of at most {size:,} full rows' tokens"
    return f"{TITLES[name]} batches of {shape.rows:,} run {how}"


def _window(settings: Settings) -> str:
    steps, weight = settings.size.steps, settings.size.weight
    limits = [] if steps is None else ["a varying number of" if callable(steps) else f"{steps:,}"]
    limits = [f"{each} batches" for each in limits]
    limits += [f"batches with a weight of {weight:,g}"] * (weight != float("inf"))
    return f"An update takes {', or '.join(limits)}."


def _choice(title: str, choice: Choice, size: int) -> list[str]:
    batches, count = f"{title} batches", ""
    if choice.rows is not None:
        batches, count = f"{batches} of {choice.rows:,}", f"{-(-choice.rows // size):,} "
    if choice.plan == "WholeBatch":
        return [f"{batches} run whole (WholeBatch), as they are no larger than {size:,}."]
    passes = {"OnePass": "in one pass (OnePass)", "TwoPasses": "in two passes (TwoPasses)"}
    how = passes.get(choice.plan, f"through {choice.plan}")
    lines = [f"{batches} run as {count}micro-batches of {size:,}, {how}."]
    if choice.is_forced:
        lines.append("  Why: component= asks for it.")
    if choice.causes:
        lead = "Why two" if choice.plan == "TwoPasses" else "May be inexact"
        lines.append(f"  {lead}: {_listed(choice.causes)}.")
    elif not choice.is_forced:
        lines.append("  Why one: no micro-batch has to wait for the work on another.")
    for name, each in choice.schedules.items():
        if each.kept:
            lines += [
                f"  Stages: {name} runs in {each.stages:,}.",
                f"  Kept: {_kept(each, choice.rows)}.",
            ]
    if choice.is_staged and choice.splitter and (shelf := choice.splitter.tiles.shelf):
        lines.append(
            f"  What is kept past {memory.in_words(shelf.limit)} goes to the host or to disk."
        )
    held = [cause for each in choice.schedules.values() for cause in each.held]
    if held := [*held, *(choice.splitter.causes.values() if choice.splitter else ())]:
        lines.append(f"  The whole batch is held where {_listed(held)}.")
    return lines


def _kept(findings: Findings, rows: int | None) -> str:
    count = len(findings.kept)
    text = f"{count:,} tensor{'s' * (count > 1)} between stages"
    if findings.bytes_for_a_row is not None:
        text += f", at most {memory.in_words(int(findings.bytes_for_a_row * (rows or 1)))} at once"
        text += " for each row" * (rows is None)
    return f"{text}, from {_first(list(dict.fromkeys(findings.kept)), ', ')}"


def _listed(causes: Sequence[Cause]) -> str:
    """The first for each culprit, since the rest follow from it as a rule."""
    first = {cause.culprit: cause for cause in reversed(causes)}
    named = [str(first[each]) for each in dict.fromkeys(cause.culprit for cause in causes)]
    return _first(named, "; ")


def _first(named: list[str], separator: str) -> str:
    more = len(named) - _MOST_NAMED
    return separator.join(named[:_MOST_NAMED] + [f"and {more} more"] * (more > 0))
