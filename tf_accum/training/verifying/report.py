"""Judges how far two results of a step are apart, beside how far rounding alone moves one."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

# Ours may differ by this many times plain Keras's own noise.
_ALLOWED_OVER_NOISE = 5


@dataclasses.dataclass
class Difference:
    """For one variable. All figures are Euclidean norms.

    Attributes:
        change: That which plain Keras's step has made.
        floor: What storing the result may round away.
        slack: What a long sum may lose in any order. Nudged inputs do not show all of that.
        error: Between our change and that.
        noise: The most by which plain Keras's own has differed, on nudged or reordered rows.
    """

    name: str
    change: float
    floor: float
    slack: float
    error: float = 0
    noise: float = 0

    @property
    def excess(self) -> float:
        """Up to 1, rounding explains the error."""
        allowed = max(_ALLOWED_OVER_NOISE * max(self.noise, self.floor), self.slack)
        if not self.error:
            return 0
        return self.error / allowed if allowed and math.isfinite(self.error) else math.inf

    def note_noise(self, distance: float, *, is_sure: bool) -> None:
        """Unless it is sure to be rounding, it must be small. With dropout, rows' order matters."""
        if is_sure or distance <= min(100 * max(self.noise, self.floor), 0.02 * self.change):
            self.noise = max(self.noise, distance)

    def relative(self, norm: float) -> float:
        return norm and (norm / self.change if self.change else math.inf)


def drowns(differences: Sequence[Difference]) -> bool:
    """Whether the noise is so loud that almost any result would pass."""
    noises = [x.relative(max(x.noise, x.floor)) for x in differences if x.change]
    return bool(noises) and _ALLOWED_OVER_NOISE * statistics.median(noises) >= 1


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `verify` has found. It is true if the two steps agree; print it to see by how much.

    Attributes:
        rows: Those of the batch that were used.
        variable: The name of the one that differs most, for its noise.
        error: How far its change is from plain Keras's, relative to that.
        noise: How far plain Keras's is from itself when its inputs are nudged, likewise.
    """

    rows: int
    variable: str
    error: float
    noise: float
    _agrees: bool
    _text: str

    @classmethod
    def of(
        cls, differences: Sequence[Difference], rows: int, how: str, doubt: str | None, hint: str
    ) -> "Report":
        """`how` says how the rows were cut, and `doubt` why nothing can be concluded."""
        worst = max(differences, key=lambda each: (each.excess, each.change > 0))
        error, noise = worst.relative(worst.error), worst.relative(max(worst.noise, worst.floor))
        agrees = worst.excess <= 1 and doubt is None
        verdict = "agrees with" if agrees else "differs from"
        verdict = verdict if doubt is None or worst.excess > 1 else "could not be compared with"
        lines = [
            f"tf_accum's step {verdict} plain Keras's, on {rows:,} rows {how}.",
            f"  Worst: {worst.name}, whose change differs by {error:.1e}. Rounding alone moves "
            f"plain Keras's by {noise:.1e}.",
        ]
        lines += [] if agrees else [f"  {doubt or hint}"]
        return cls(rows, worst.name, error, noise, agrees, "\n".join(lines))

    def __bool__(self) -> bool:
        return self._agrees

    def __repr__(self) -> str:
        return self._text
