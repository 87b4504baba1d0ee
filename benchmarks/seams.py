"""Draws the tiles of one `predict`, and its error beside that of patches of the same size.

python -m benchmarks.seams --plot docs/images/tiles.png
"""

import argparse
import itertools
from typing import Any
from unittest import mock

import numpy as np
from matplotlib import patches, pyplot
from scipy import ndimage

import tf_accum
from benchmarks.unets import batch_of, unet
from tf_accum.compiler.emit import sweeps
from tf_accum.compiler.sweep.sweep import SweepPlan, even_tiles

SHAPE, WIDTHS, LIMIT = (192, 192), (16, 32), "2560KiB"


def tiled_prediction(image: np.ndarray) -> tuple[np.ndarray, SweepPlan]:
    """With the plan of the first sweep."""
    model = tf_accum.accumulate(unet(SHAPE, WIDTHS, None, "mse"), memory_limit=LIMIT)
    with mock.patch.object(sweeps, "SweepLoop", wraps=sweeps.SweepLoop) as loops:
        return model.predict(image, verbose=0), loops.call_args_list[0].args[0].payload


def edges_of(plan: SweepPlan, axis: int) -> tuple[Any, Any]:
    """The pixels of the image that each tile stands for, and those that it reads."""
    sweep = plan.sweep
    tiles = even_tiles(sweep.units[axis], plan.counts[axis])
    (image,) = (part for part in sweep.reads if not part.is_whole)
    own = np.transpose(tiles) * SHAPE[axis] // sweep.units[axis]
    return own, np.transpose(sweep.ranges(axis, tiles).needed[image])


def box(rows: Any, columns: Any, **style: Any) -> patches.Rectangle:
    return patches.Rectangle(
        (columns[0] - 0.5, rows[0] - 0.5), np.ptp(columns), np.ptp(rows), **style
    )


def main(path: str) -> None:
    image = 12 * ndimage.gaussian_filter(batch_of(SHAPE)[0], [0, 4, 4, 0])
    plain = unet([None, None], WIDTHS, None, "mse")
    whole, by_patches = np.asarray(plain(image)), np.zeros_like(image)
    ours, plan = tiled_prediction(image)
    (rows, read_rows), (columns, read_columns) = (edges_of(plan, axis) for axis in (0, 1))
    figure, (left, *others) = pyplot.subplots(1, 3, figsize=(10, 3.5), layout="constrained")
    left.imshow(image[0, ..., 0], "gray")
    for own in itertools.product(rows, columns):
        index = (slice(None), *itertools.starmap(slice, own))
        by_patches[index] = plain(image[index])
        left.add_patch(box(*own, fill=False, color="white", linewidth=0.6))
    middle = len(rows) // 2, len(columns) // 2
    for sides, alpha in ((read_rows, read_columns), 0.4), ((rows, columns), 0.7):
        left.add_patch(
            box(sides[0][middle[0]], sides[1][middle[1]], color="tab:orange", alpha=alpha)
        )
    left.set(title="A tile, and the halo that it reads", xticks=[], yticks=[])
    errors = {"patches": np.abs(by_patches - whole), "tf_accum": np.abs(ours - whole)}
    for axes, (name, error) in zip(others, errors.items(), strict=True):
        shown = axes.imshow(error[0, ..., 0], "Reds", vmin=0, vmax=errors["patches"].max())
        axes.set(title=f"Error of {name}: up to {error.max():.1g}", xticks=[], yticks=[])
    figure.colorbar(shown, ax=others)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.seams")
    parser.add_argument("--plot", default="tiles.png")
    main(parser.parse_args().plot)
