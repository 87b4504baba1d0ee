"""The factors of the lists and optionals in which loops and branches keep tensors.

A list's first axis counts its items, and is never cut. So axis 1 of a list is axis 0 of each item.
"""

from collections.abc import Sequence

from tf_accum.compiler.graph import Node
from tf_accum.compiler.rules.factor import Combine, Factor, rule

# An empty list has no rank, and so offers this many axes.
_MOST_AXES = 8

# For each input and output: `L` is a list, or the tensor that stacks its items; `i` is an item; `s`
# spells an item's shape; and `=` is the same for every tile.
SIGNATURES = {
    "EmptyTensorList": "s_>L",
    "TensorListReserve": "s_>L",
    "TensorListFromTensor": "Ls>L",
    "TensorListStack": "Ls>L",
    "TensorListSetItem": "L_i>L",
    "TensorListGetItem": "L_s>i",
    "TensorListPushBack": "Li>L",
    "TensorListPopBack": "Ls>Li",
    "TensorListResize": "L_>L",
    "TensorListGather": "L_s>L",
    "TensorListScatterIntoExistingList": "LL_>L",
    "TensorListLength": "L>=",
    "TensorListElementShape": "L>=",
    "OptionalNone": ">L",
    "OptionalFromValue": "i>L",
    "OptionalGetValue": "L>i",
}


@rule("FakeParam")
def _filler(node: Node) -> list[Factor]:
    """Under XLA, a branch gives this in place of what only the other branch's gradient needs."""
    return [Factor({}, {0: axis}) for axis in range(node.outputs[0].shape.rank or 0)]


@rule(SIGNATURES)
def _list(node: Node) -> list[Factor]:
    given, results = SIGNATURES[node.kind].split(">")
    if (len(given), len(results)) != (len(node.inputs), len(node.outputs)):
        return []

    def layouts(roles: Sequence[str], axis: int) -> dict[int, int | Combine]:
        by_role: dict[str, int | Combine] = {"L": axis + 1, "i": axis, "=": Combine.SAME}
        return {place: by_role[role] for place, role in enumerate(roles) if role in by_role}

    pairs = zip(given + results, node.inputs + node.outputs, strict=True)
    ranks = [
        len(x.dims) - (role == "L") for role, x in pairs if role in "Li" and x.dims is not None
    ]
    spelled = [place for place, role in enumerate(given) if role == "s"]
    return [
        Factor(layouts(given, axis), layouts(results, axis), dict.fromkeys(spelled, axis))
        for axis in range(min(ranks, default=_MOST_AXES))
    ]
