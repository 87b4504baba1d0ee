"""How long the tensors between a block's stages are kept."""

from collections.abc import Collection, Mapping, Sequence

from tf_accum.blocks.stages import Stage, row_bytes
from tf_accum.compiler.schedule.lifetimes import Life, held_for_later, sizes_alive
from tf_accum.rowwise.analysis import Analysis


def lives_in(analysis: Analysis, stages: Sequence[Stage]) -> dict[str, Life]:
    """Their sizes are for one row."""
    firsts = {each.name: i for i, stage in enumerate(stages) for each in stage.kept}
    return {
        each.name: Life(each, firsts.get(each.name, 0), i, row_bytes(analysis, each))
        for i, stage in enumerate(stages)
        for each in stage.fetched
    }


def retained(lives: Mapping[str, Life], count: int) -> set[str]:
    return {life.tensor.name for life in held_for_later(list(lives.values()), count)}


def peak(lives: Mapping[str, Life], count: int, held: Collection[str] = ()) -> int:
    """The most bytes for each row that are kept at once, if those in `held` stay to the end."""
    longer = [x._replace(last=count) if name in held else x for name, x in lives.items()]
    return int(max(sizes_alive(longer, count), default=0))
