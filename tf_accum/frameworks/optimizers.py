"""The optimizers of either Keras."""

from tf_accum.frameworks.keras3 import optimizers
from tf_accum.frameworks.kinds import for_either

variables_of = for_either(optimizers.variables_of)
clips_on_each_replica = for_either(optimizers.clips_on_each_replica)
norm_of_slices = for_either(optimizers.norm_of_slices)

# A variable of Keras 2 is its own.
backend_variable = optimizers.backend_variable
