"""Turns a model back into a plain Keras one for a while."""

import contextlib
from collections.abc import Iterator

import keras

from tf_accum.frameworks import kinds, models
from tf_accum.frameworks.keras3.models import STEP_FUNCTIONS, keeping_optimizer
from tf_accum.overrides import without_overrides
from tf_accum.training.fit import ATTRIBUTE
from tf_accum.training.optimizer import AccumulatingOptimizer, accumulation_of


@contextlib.contextmanager
def as_plain(model: keras.Model) -> Iterator[None]:
    """Meanwhile it may be given to `accumulate` anew. Afterwards it has its own steps back."""
    own = vars(model)
    before = {name: own[name] for name in (ATTRIBUTE, *STEP_FUNCTIONS) if name in own}
    with contextlib.ExitStack() as stack:
        # `micro_batched` overrides `call`, and is the user's choice for both.
        stack.enter_context(without_overrides(model, keeping=["call"]))
        if not kinds.is_keras2(model):
            stack.enter_context(keeping_optimizer(model))
        if (loss := models.way_to_compiled_loss(model)[0]) not in (None, model):
            stack.enter_context(without_overrides(loss))
        own.pop(ATTRIBUTE, None)
        own.update(dict.fromkeys(STEP_FUNCTIONS))
        if isinstance(model.optimizer, AccumulatingOptimizer):
            model.optimizer = accumulation_of(model.optimizer).optimizer
        try:
            yield
        finally:
            own.pop(ATTRIBUTE, None)
            own.update(before)
