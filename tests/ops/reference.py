"""A window and the optimizer rules in NumPy float64, and seeded gradients to feed them."""

import numpy as np

from tests.ops.harness import Rows


def random_gradient(rng, shape, dtype, kind):
    """`kind` is "none", "dense", "sparse", or "any" to draw one."""
    if kind == "any":
        kind = rng.choice(["none", "dense", "sparse", "sparse"])
    if kind == "none":
        return None
    if kind == "dense" or not shape:
        return np.asarray(rng.normal(size=shape)).astype(dtype.as_numpy_dtype)
    count = rng.integers(0, shape[0] + 1)
    indices = rng.integers(0, max(shape[0], 1), count).astype(rng.choice(["int32", "int64"]))
    return Rows(rng.normal(size=(count, *shape[1:])).astype(dtype.as_numpy_dtype), indices)


def densify(gradient, shape):
    if not isinstance(gradient, Rows):
        return np.asarray(gradient).astype(np.float64)
    dense = np.zeros(shape)
    np.add.at(dense, gradient.indices, gradient.values.astype(np.float64))
    return dense


def window(batches, shapes, reduction="MEAN"):
    """The result for a list of (gradients, weight), each tensor as None, an array or Rows."""
    total = sum(weight for _, weight in batches)
    results = []
    for i, shape in enumerate(shapes):
        given = [(gradients[i], w) for gradients, w in batches if gradients[i] is not None]
        sums = sum((w * densify(g, shape) for g, w in given if w), np.zeros(shape))
        if reduction == "MEAN" and total:
            sums = sums / total
        if not given:
            results.append(None)
        elif all(isinstance(g, Rows) for g, _ in given):
            touched = [(set(g.indices.tolist()), w) for g, w in given if w]
            rows = sorted(set().union(*(indices for indices, _ in touched)))
            for row in rows if reduction == "ROW_MEAN" else ():
                sums[row] /= sum(w for indices, w in touched if row in indices)
            results.append(Rows(sums[rows], np.array(rows, np.int64)))
        else:
            results.append(sums)
    return results


def squared_norm(gradients, shapes):
    pairs = zip(gradients, shapes, strict=True)
    return sum(np.sum(densify(g, shape) ** 2) for g, shape in pairs if g is not None)


def clipped(gradient, clip, limit, global_norm):
    if clip == "value":
        return np.clip(gradient, -limit, limit)
    norm = {"none": 0, "norm": np.sqrt(np.sum(gradient**2)), "global_norm": global_norm}[clip]
    return gradient * limit / max(norm, limit)


def step(rule, variable, slots, gradient, iteration, rate, beta_1, beta_2, epsilon, weight_decay):
    """Returns the new variable and slots."""
    variable = variable * (1 - rate * weight_decay)
    if rule == "sgd":
        return variable - rate * gradient, []
    if rule == "adam":
        m = beta_1 * slots[0] + (1 - beta_1) * gradient
        v = beta_2 * slots[1] + (1 - beta_2) * gradient**2
        alpha = rate * np.sqrt(1 - beta_2 ** (iteration + 1)) / (1 - beta_1 ** (iteration + 1))
        return variable - alpha * m / (np.sqrt(v) + epsilon), [m, v]
    m = beta_1 * slots[0] - rate * gradient
    return variable + (beta_1 * m - rate * gradient if rule == "nesterov" else m), [m]
