"""Says in words how a model's batches run, and why."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from tf_accum import memory, replicas
from tf_accum.compiler.causes import Cause
from tf_accum.compiler.schedule.findings import Findings
from tf_accum.frameworks.calls.splitter import Splitter
from tf_accum.training import memory_table
from tf_accum.training.accumulation import Settings
from tf_accum.training.plans.plan import Batch
from tf_accum.training.sizing.choosing import GIVEN
from tf_accum.training.sizing.decisions import ByWay, Decision
from tf_accum.training.sizing.shapes import Shape
from tf_accum.training.sizing.sizer import Outlook, Sizer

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
        replicas: Those that share a batch.
    """

    plan: str
    is_forced: bool
    rows: int | None
    causes: Sequence[Cause]
    splitter: Splitter | None
    findings: Findings | None = None
    replicas: int = 1

    @classmethod
    def of(
        cls, plan: str, is_forced: bool, rows: int | None, causes: Any, batch: Batch
    ) -> "Choice":
        """Once the plan has run."""
        findings = batch.compiled.findings if batch.compiled else None
        return cls(plan, is_forced, rows, causes, batch.splitter, findings, replicas.count())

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
    lines = list[str]()
    if not isinstance(size, int):
        return "Each batch runs as it is given (WholeBatch): there is no micro_batch_size."
    if not choices:
        lines.append(f"Batches will run in micro-batches of {size:,}. The first decides the plan.")
    for name, title in TITLES.items():
        if name in choices:
            lines += choice_lines(title, choices[name], size)
    return "\n".join([*lines, f"Why {size:,}: {GIVEN}."])


def describe_automatic(
    model: keras.Model,
    sizers: Mapping[str, Sizer],
    choices: ByWay,
    trims: Callable[[str], bool],
) -> str:
    """`choices` has the plan of each step and variant."""
    lines = list[str]()
    if not any(sizer.latest or sizer.outlook for sizer in sizers.values()):
        lines.append("The first batch will decide the size of micro-batches, and the plan.")
    for name, sizer in sizers.items():
        outlook = sizer.outlook
        if outlook and outlook.refusal:
            lines += refused(model, name, outlook)
        elif sizer.latest:
            shape, decision = sizer.latest
            way, is_trimmed = decision.way, trims(name)
            choice, size = choices.of(way).get(name), _size(shape, decision, is_trimmed)
            if size and choice and not is_trimmed:
                lines += choice_lines(
                    TITLES[name], dataclasses.replace(choice, rows=shape.rows), size
                )
            else:
                plan = f" ({choice.plan})" if choice else ""
                lines.append(f"{_how(model, name, shape, decision, is_trimmed)}{plan}.")
            lines.append(why(size, decision))
            forecast = outlook and outlook.decision.shape == decision.shape and outlook.forecast
            if forecast and (way.size is None or forecast.can_cut):
                lines += memory_table.describe(model, forecast, way, decision.limit)
    return "\n".join(lines)


def refused(model: keras.Model, name: str, outlook: Outlook) -> list[str]:
    decision, count = outlook.decision, model.distribute_strategy.num_replicas_in_sync
    assert outlook.forecast is not None
    return [
        f"{batches_of(TITLES[name], decision.shape.rows, count)} are refused. {outlook.refusal}",
        *memory_table.describe(
            model, outlook.forecast, decision.way, outlook.limit.utmost, is_refused=True
        ),
    ]


def why(size: int | None, decision: Decision) -> str:
    return f"  Why {f'{size:,}' if size else 'whole'}: {decision.reason}."


def batches_of(title: str, rows: int | None, count: int) -> str:
    """`rows` are those on one of `count` replicas."""
    text = f"{title} batches" + ("" if rows is None else f" of {rows:,}")
    return text + f" on each of {count} replicas" * (count > 1)


def in_one_line(
    model: keras.Model, name: str, shape: Shape, decision: Decision, is_trimmed: bool
) -> str:
    return f"{_how(model, name, shape, decision, is_trimmed)}: {decision.reason}."


def _size(shape: Shape, decision: Decision, is_trimmed: bool) -> int | None:
    """None if the batch runs whole, as a trimmed one never does."""
    return (decision.way.size or shape.rows) if is_trimmed else decision.way.size


def _how(model: keras.Model, name: str, shape: Shape, decision: Decision, is_trimmed: bool) -> str:
    size = _size(shape, decision, is_trimmed)
    how = "whole" if size is None else f"in micro-batches of {size:,}"
    if is_trimmed:
        how = f"in micro-batches of at most {size:,} full rows' tokens"
    how += ", with tiles or recomputation within each" * bool(decision.way.room)
    count = model.distribute_strategy.num_replicas_in_sync
    return f"{batches_of(TITLES[name], shape.rows, count)} run {how}"


def choice_lines(title: str, choice: Choice, size: int) -> list[str]:
    batches = batches_of(title, choice.rows, choice.replicas)
    count = "" if choice.rows is None else f"{-(-choice.rows // size):,} "
    if choice.plan == "WholeBatch":
        return [f"{batches} run whole (WholeBatch), as they are no larger than {size:,}."]
    passes = {"OnePass": "in one pass (OnePass)", "TwoPasses": "in two passes (TwoPasses)"}
    how = passes.get(choice.plan, f"through {choice.plan}")
    if choice.rows == 1:
        return [f"{batches} run as one micro-batch ({choice.plan})."]
    lines = [f"{batches} run as {count}micro-batches of {size:,}, {how}."]
    if choice.is_forced:
        lines.append("  Why: component= asks for it.")
    if choice.causes:
        lead = "Why two" if choice.plan == "TwoPasses" else "May be inexact"
        lines.append(f"  {lead}: {listed(choice.causes)}.")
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
        lines.append(f"  The whole batch is held where {listed(held)}.")
    return lines


def _kept(findings: Findings, rows: int | None) -> str:
    count = len(findings.kept)
    text = f"{count:,} tensor{'s' * (count > 1)} between stages"
    if findings.bytes_for_a_row is not None:
        text += f", at most {memory.in_words(int(findings.bytes_for_a_row * (rows or 1)))} at once"
        text += " for each row" * (rows is None)
    return f"{text}, from {memory_table.first_few(list(dict.fromkeys(findings.kept)))}"


def listed(causes: Sequence[Cause]) -> str:
    """The first for each culprit, since the rest follow from it as a rule."""
    first = {cause.culprit: cause for cause in reversed(causes)}
    named = [str(first[each]) for each in dict.fromkeys(cause.culprit for cause in causes)]
    return memory_table.first_few(named, "; ")
