"""`global_batch=True`: each replica traces the step that one device would run on the whole batch.

It then computes only its share of each loop's tiles, which `compiler.emit.sharing` sees to.
"""

import contextlib
from collections.abc import Iterator

import keras

from tf_accum.frameworks.keras3 import models, optimizers
from tf_accum.internals import variables
from tf_accum.overrides import overriding
from tf_accum.training.sizing import eager


@contextlib.contextmanager
def on_one_device(model: keras.Model) -> Iterator[None]:
    """In a replica's trace: the model and its optimizers see no strategy."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(overriding(model, **{models.STRATEGY: None}))
        for each in eager.held_by(model):
            if optimizers.STRATEGY in getattr(each, "__dict__", ()):
                own = {optimizers.STRATEGY: variables.default_strategy()}
                stack.enter_context(overriding(each, **own))
        stack.enter_context(variables.without_strategy())
        yield
