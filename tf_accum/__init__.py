"""Exact, fast, resumable gradient accumulation for TensorFlow and Keras."""

import sys

if sys.platform != "linux":
    raise ImportError(
        f"tf_accum runs only on Linux, and this is {sys.platform}. On Windows, use WSL 2; on "
        "macOS, a Linux container."
    )

from tf_accum import components
from tf_accum.accumulators import (
    ConditionalAccumulator,
    GradientAccumulator,
    SparseConditionalAccumulator,
)
from tf_accum.backup import BackupAndRestore
from tf_accum.checkpoint import Checkpoint, SaveableHook
from tf_accum.data import (
    Decoder,
    ExampleDecoder,
    ImageClassificationParser,
    Parser,
    TokenSequenceParser,
    read_dataset,
)
from tf_accum.distribute.server import serve
from tf_accum.frameworks.calls.declared import row_wise
from tf_accum.frameworks.calls.micro_batched import micro_batched
from tf_accum.hooks.clipping import adaptive_clip_hook, clip_by_norm_hook
from tf_accum.native import library_path, raw_ops
from tf_accum.registry import (
    Component,
    ComponentSpec,
    Registry,
    VariableStore,
    Workspace,
    default_registry,
    register,
)
from tf_accum.saved_tensors import (
    SavedTensorsHooks,
    save_as_bfloat16,
    save_as_int8,
    save_on_disk,
    save_on_host,
    saved_tensors_hooks,
)
from tf_accum.trainer import Trainer
from tf_accum.training import AccumulatingOptimizer, InexactWarning, accumulate, explain, verify

__version__ = "0.1.0"

__all__ = [
    "AccumulatingOptimizer",
    "BackupAndRestore",
    "Checkpoint",
    "Component",
    "ComponentSpec",
    "ConditionalAccumulator",
    "Decoder",
    "ExampleDecoder",
    "GradientAccumulator",
    "ImageClassificationParser",
    "InexactWarning",
    "Parser",
    "Registry",
    "SaveableHook",
    "SavedTensorsHooks",
    "SparseConditionalAccumulator",
    "TokenSequenceParser",
    "Trainer",
    "VariableStore",
    "Workspace",
    "accumulate",
    "adaptive_clip_hook",
    "clip_by_norm_hook",
    "components",
    "default_registry",
    "explain",
    "library_path",
    "micro_batched",
    "raw_ops",
    "read_dataset",
    "register",
    "row_wise",
    "save_as_bfloat16",
    "save_as_int8",
    "save_on_disk",
    "save_on_host",
    "saved_tensors_hooks",
    "serve",
    "verify",
]
