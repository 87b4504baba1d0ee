"""One class for each struct in `cc/rules/`, which says what of a Keras optimizer goes to it."""

from typing import Any

import keras

from tf_accum.frameworks.keras3.optimizers import slots
from tf_accum.registry import ComponentSpec, register
from tf_accum.updates.fused import Fused


@register
class FusedSgd(Fused):
    """SGD, with momentum or Nesterov's. Without momentum or decay it touches only given rows."""

    optimizer_types = (keras.optimizers.SGD,)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        if optimizer.momentum == 0:
            return "sgd", []
        return "nesterov" if optimizer.nesterov else "momentum", slots(optimizer, "momentum")

    def rates(self, optimizer: Any) -> list[Any]:
        return [optimizer.momentum, 0.0, 0.0]


@register
class FusedAdam(Fused):
    """Adam and AdamW, with or without `amsgrad`."""

    optimizer_types = (keras.optimizers.Adam, keras.optimizers.AdamW)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        if optimizer.amsgrad:
            return "amsgrad", slots(optimizer, "momentum", "velocity", "velocity_hat")
        return "adam", slots(optimizer, "momentum", "velocity")

    def rates(self, optimizer: Any) -> list[Any]:
        return [optimizer.beta_1, optimizer.beta_2, optimizer.epsilon]


@register
class LazyAdam(FusedAdam):
    """Adam and AdamW, but a row that no gradient of the window has keeps its value and moments.

    Keras moves such a row, so this is chosen only by `component="LazyAdam"`.
    """

    lazy = True

    def objection(self, spec: ComponentSpec) -> str | None:
        if spec.options.get("forced") != type(self).__name__:
            return "it changes the result, and so must be asked for"
        return super().objection(spec)


@register
class FusedRmsprop(Fused):
    """RMSprop, with or without momentum, and centered or not."""

    optimizer_types = (keras.optimizers.RMSprop,)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        rule, names = "rmsprop", ["velocity"]
        if optimizer.momentum > 0:
            rule, names = f"{rule}_momentum", [*names, "momentum"]
        if optimizer.centered:
            rule, names = f"{rule}_centered", [*names, "average_gradient"]
        return rule, slots(optimizer, *names)

    def rates(self, optimizer: Any) -> list[Any]:
        return [optimizer.momentum, optimizer.rho, optimizer.epsilon]


@register
class FusedAdagrad(Fused):
    """Adagrad. Without decay it touches only given rows."""

    optimizer_types = (keras.optimizers.Adagrad,)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        return "adagrad", slots(optimizer, "accumulator")

    def rates(self, optimizer: Any) -> list[Any]:
        return [0.0, 0.0, optimizer.epsilon]


@register
class FusedLion(Fused):
    """Lion."""

    optimizer_types = (keras.optimizers.Lion,)

    def rule(self, optimizer: Any) -> tuple[str, list[Any]]:
        return "lion", slots(optimizer, "momentum")

    def rates(self, optimizer: Any) -> list[Any]:
        return [optimizer.beta_1, optimizer.beta_2, 0.0]
