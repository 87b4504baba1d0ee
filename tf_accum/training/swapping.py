"""Applies a carried window before `SwapEMAWeights` puts the averages in the model for good.

`fit` itself applies the leftovers after its last callbacks, when that would move the averages.
"""

from typing import Any

import keras


def around(callbacks: list[Any], model: keras.Model) -> list[Any] | None:
    """The callbacks with ours before and after them, or None if none are needed."""
    swaps = [
        each
        for each in callbacks
        if isinstance(each, keras.callbacks.SwapEMAWeights) and each.swap_on_epoch
    ]
    if not swaps:
        return None

    def before(epoch: int, logs: Any) -> None:
        if epoch == swaps[0].params["epochs"] - 1:
            model.optimizer.flush()

    def after(epoch: int, logs: Any) -> None:
        """Only now is it known whether a callback has stopped the training."""
        if model.stop_training and int(model.optimizer.num_accumulated()):
            swaps[0].on_epoch_begin(epoch)
            model.optimizer.flush()
            swaps[0].on_epoch_end(epoch, logs)

    first, last = (keras.callbacks.LambdaCallback(on_epoch_end=each) for each in (before, after))
    return [first, *callbacks, last]
