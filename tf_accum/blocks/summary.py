"""What `explain` says of a block that runs in stages."""

import dataclasses
from collections.abc import Collection, Mapping

from tf_accum.blocks import lifetimes
from tf_accum.blocks.lifetimes import Life
from tf_accum.blocks.stages import is_sized


@dataclasses.dataclass
class Summary:
    """Is filled in as the block's passes are planned. It holds nothing of their graph.

    Attributes:
        owners: For each of the block's ops, what messages call the layer that made it.
        forward: The stages of the forward pass.
        backward: Those of the backward pass, if there has been one.
        crossing: The number of tensors that the forward pass keeps between stages.
        held: The owners of those that wait for the backward pass.
        peak: The most bytes for each row that either pass keeps at once.
        is_sized: Whether that is known before a run.
    """

    owners: Mapping[str, str]
    forward: int = 0
    backward: int = 0
    crossing: int = 0
    held: list[str] = dataclasses.field(default_factory=list)
    peak: int = 0
    is_sized: bool = True

    def note(
        self, lives: Mapping[str, Life], count: int, held: Collection[str], *, is_forward: bool
    ) -> None:
        self.peak = max(self.peak, lifetimes.peak(lives, count, held))
        self.is_sized &= all(is_sized(life.tensor) for life in lives.values())
        if not is_forward:
            self.backward = self.backward or count
            return
        self.forward, self.crossing = count, len(lives)
        ops = [life.tensor.op.name for name, life in lives.items() if name in held]
        self.held = [self.owners.get(op, "the model") for op in ops]
