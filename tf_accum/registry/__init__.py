"""Chooses the best of several implementations of a stage."""

from tf_accum.registry.component import Component, ComponentSpec
from tf_accum.registry.registry import Registry, default_registry, register
from tf_accum.registry.store import VariableStore
from tf_accum.registry.workspace import Workspace

__all__ = [
    "Component",
    "ComponentSpec",
    "Registry",
    "VariableStore",
    "Workspace",
    "default_registry",
    "register",
]
