"""What `explain` says of a window of batches, and of several replicas."""

from typing import Any

from tf_accum.compiler.causes import Cause
from tf_accum.compiler.graph import MARKER, Value
from tf_accum.compiler.trace.owners import STEP
from tf_accum.frameworks import models
from tf_accum.frameworks.optimizers import clips_on_each_replica
from tf_accum.training.explanation import listed
from tf_accum.training.step import TrainStep


def of_window(step: TrainStep) -> list[str]:
    """Its size, and what it holds for the latest batches."""
    steps, weight = step.settings.size.steps, step.settings.size.weight
    limits = [] if steps is None else ["a varying number of" if callable(steps) else f"{steps:,}"]
    limits = [f"{each} batches" for each in limits]
    limits += [f"batches with a weight of {weight:,g}"] * (weight != float("inf"))
    lines, causes = (
        [f"An update takes {', or '.join(limits)}."] * (steps != 1),
        step.streaming.causes,
    )
    if where := step.streaming.forced_by:
        certain = [each for each in causes or () if each.is_certain]
        return lines + [
            f"Not exact: {listed(certain)}, and {where} each batch runs by itself."
        ] * bool(certain)
    if step.has_one_batch:
        return lines
    if causes or step.is_global:
        why = listed(causes) if causes else "global_batch=True"
        return [*lines, f"The window keeps them, and they run as one batch. Why: {why}."]
    return lines + ["The window adds up their gradients, which the graph proves to be exact."] * (
        causes is not None and steps != 1
    )


def of_replicas(step: TrainStep, specs: Any) -> list[str]:
    """For batches of those specs, if there have been any."""
    count = step.model.distribute_strategy.num_replicas_in_sync
    if step.is_global:
        return [f"The {count} replicas give what one device gives (global_batch=True)."]
    if count == 1 or specs is None or not (step.joiner and step.accumulation):
        return []
    if not (causes := _causes_against_replicas(step, specs)):
        return []
    return [
        f"The {count} replicas each see only their share, as under plain Keras. That may matter, "
        f"because {listed(causes)}. global_batch=True gives what one device gives."
    ]


def _causes_against_replicas(step: TrainStep, specs: Any) -> list[Cause]:
    found = step.streaming.survey_for(specs)
    if found.recording is None:
        return list(found.causes)
    markers = (node.payload for node in found.recording.graph.nodes if node.kind == MARKER)
    if not all(each.uses_variables for each in markers):
        return []  # The model makes exchanges of its own.
    causes = list(found.proof.causes)
    if models.own_method(step.model, "train_step"):  # The replicas' divisors are then not pooled.
        assert step.accumulation is not None
        if any(isinstance(each.source, Value) for each in found.proof.divisor):
            causes.append(Cause(STEP, "divides by a count of its own share"))
        if clips_on_each_replica(step.accumulation.optimizer):
            causes.append(Cause("the optimizer", "clips each replica's gradient"))
    return causes
