"""Looks up the factors of a node. An op with no rule has none, and so runs whole."""

import tensorflow as tf

from tf_accum.compiler.graph import AFTER, Node
from tf_accum.compiler.rules import arithmetic, lists, movement, networks  # noqa: F401 (the rules)
from tf_accum.compiler.rules.contents import MEASURING_OPS, Unknown
from tf_accum.compiler.rules.factor import RULES, Combine, Factor, rank_of, rule


def factors_of(node: Node) -> list[Factor]:
    try:
        return list(RULES[node.kind](node)) if node.kind in RULES else []
    except Unknown:
        return []


@rule(MEASURING_OPS)
def _measuring(node: Node) -> list[Factor]:
    """Any tile shows the shape of the whole tensor."""
    if node.inputs[0].dtype == tf.variant:
        return []
    return [Factor({0: axis}, {0: Combine.SAME}) for axis in range(rank_of(node.inputs[0]))]


@rule(AFTER)
def _after(node: Node) -> list[Factor]:
    return [Factor({1: axis}, {0: Combine.SAME}) for axis in range(rank_of(node.inputs[1]))]
