"""Says where a step's memory goes, so that a user can size a container."""

from collections.abc import Sequence

import keras

from tf_accum.compiler.nest.findings import NestFindings
from tf_accum.memory import in_words
from tf_accum.training.sizing.decisions import Way
from tf_accum.training.sizing.forecast import GRADIENTS, Forecast
from tf_accum.training.sizing.refusals import resident_bytes

_MOST_LISTED = 5
# Of the peak. A smaller owner counts among the others.
_LEAST_LISTED = 0.02


def describe(
    model: keras.Model,
    forecast: Forecast,
    way: Way,
    allowed: int | None,
    *,
    is_refused: bool = False,
) -> list[str]:
    """`allowed` is the limit, if one bounds the step."""
    replicas = model.distribute_strategy.num_replicas_in_sync
    peak = f"  Peak: {'about ' * forecast.is_guessed}{in_words(forecast.need(way))}"
    peak += f" of the {in_words(allowed)} allowed" if allowed is not None else ""
    peak += f", on each of {replicas} replicas" * (replicas > 1)
    weights, optimizer = map(in_words, resident_bytes(model))
    beside = (
        f"  Beside that: weights {weights}, optimizer {optimizer}, the batch "
        f"{in_words(forecast.batch_bytes)}, graphs about {in_words(forecast.graph_bytes)}."
    )
    findings = forecast.nest_findings(way) if way.room else None
    # A plan that is refused has the smallest tiles, however slow, so those would only mislead.
    within = _within_a_row(findings) if findings and not is_refused else []
    if findings and findings.uncut:
        within.append(f"  Given a whole image, for lack of a rule: {first_few(findings.uncut)}.")
    return [*within, f"{peak}.", *_table(forecast, way), beside]


def _within_a_row(findings: NestFindings) -> list[str]:
    lines = []
    for (shape, axis), (size, owners) in findings.tiled.items():
        tile = [size if i == axis else n for i, n in enumerate(shape)]
        lines.append(f"  Tiled: {list(shape)} as {tile}, in {first_few(owners)}.")
    for image, (count, least, owners) in findings.swept.items():
        whole, part = (" x ".join(map(str, each)) for each in (image, least))
        sweeps = f"{count} sweeps with tiles as small as" if count > 1 else "a sweep with tiles of"
        lines.append(f"  Tiled with halos: {whole}, in {sweeps} {part}, for {first_few(owners)}.")
    if findings.recomputed:
        lines.append(f"  Recomputed: tensors of {first_few(findings.recomputed)}.")
    if findings.shelved:
        named = first_few(list(dict.fromkeys(findings.shelved)))
        amount = f"{len(findings.shelved):,} tensors ({in_words(findings.shelved_bytes)})"
        lines.append(f"  Shelved: up to {amount} for each row, of {named}.")
    return [*lines, f"  Extra time: about {findings.extra_time:.0%}, by a rough estimate."]


def first_few(named: Sequence[str], separator: str = ", ") -> str:
    more = len(named) - _MOST_LISTED
    return separator.join([*named[:_MOST_LISTED], *[f"and {more} more"] * (more > 0)])


def _table(forecast: Forecast, way: Way) -> list[str]:
    """Each column has what is alive at its own peak, and adds up to that."""
    ways = {"whole": Way(), "planned": way} if way.size else {"whole": way}
    columns = [forecast.by_owner(each) for each in ways.values()]
    if way.shelf:
        columns[-1]["kept between stages"] = way.shelf

    def share(owner: str) -> float:
        return max(each.get(owner, 0) / max(sum(each.values()), 1) for each in columns)

    owners = sorted(
        {x for each in columns for x in each} - {GRADIENTS}, key=lambda x: (-share(x), x)
    )
    listed = [owner for owner in owners[:_MOST_LISTED] if share(owner) >= _LEAST_LISTED]
    sizes = {owner: [each.get(owner, 0) for each in columns] for owner in listed}
    sizes["other tensors"] = [sum(x.get(own, 0) for own in owners[len(listed) :]) for x in columns]
    sizes[GRADIENTS] = [each[GRADIENTS] for each in columns]
    rows = {"": list(ways)} | {x: list(map(in_words, own)) for x, own in sizes.items() if any(own)}
    width = max(map(len, rows))
    return [f"    {x:<{width}}" + "".join(f"{cell:>12}" for cell in own) for x, own in rows.items()]
