import os

# Recommenders uses `tf.keras`.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
