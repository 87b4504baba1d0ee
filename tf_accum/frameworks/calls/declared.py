"""Layers, losses and metrics that are row-wise on someone's word."""

import weakref
from typing import Any, TypeVar

from tf_accum.frameworks import stock

T = TypeVar("T")

# Nothing is set on what is declared, which may be one of Keras's classes.
_DECLARED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def row_wise(thing: T) -> T:
    """Declares that a layer, loss or metric treats each row of a batch by itself, and returns it.

    tf_accum works that out for ordinary ops. Declare code that it cannot see through, such as a
    loop or a `tf.py_function`, where `explain` names it. The promise is that each tensor that goes
    in or comes out has the rows on its first axis, and that a row's result depends on no other
    row. It is not checked: a false one gives wrong weights.

    Args:
        thing: A function, an instance, or a class. A class's subclasses are not declared.

    Example:
        >>> @tf_accum.row_wise
        ... def edit_cost(y_true, y_pred):
        ...     return tf.map_fn(cost_of_one_row, (y_true, y_pred), tf.float32)
    """
    if not callable(thing):
        raise TypeError(
            "row_wise takes a layer, a loss or a metric, its class, or a function, but got "
            f"{thing!r}."
        )
    own = getattr(thing, "__func__", thing)
    _DECLARED[id(own)] = own
    return thing


def is_declared(thing: Any) -> bool:
    function = stock.function_of(thing)
    candidates = thing, type(thing), getattr(function, "__func__", function)
    return any(id(each) in _DECLARED for each in candidates)
