"""The speed that the kernels are meant to reach on an H100."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    ratio: float
    least: float

    @property
    def met(self) -> bool:
        return self.ratio >= self.least


def targets(model: str, seconds: dict[str, float]) -> list[Target]:
    """Holds the result of `timing.measure` against the targets for that model."""
    add = seconds["add"]
    found = [
        Target("torch._foreach_add_ time / ours", seconds["torch add"] / add, 1),
        Target("PyTorch fused AdamW time / ours", seconds["torch adamw"] / seconds["adamw"], 1),
    ]
    if model == "BERT-base":
        # An add moves 12 bytes an element, and a copy 8.
        found.append(Target("add bandwidth / copy's", (12 / add) / (8 / seconds["copy"]), 0.85))
    if model == "LoRA":
        each = min(seconds["add each"], seconds["torch add each"])
        found.append(Target("one launch a tensor / ours", each / add, 5))
    return found
