"""Stands in for rules_python, which Bazel 7's own tools load but the build never uses."""

def py_binary(**attributes):
    native.py_binary(**attributes)

def py_library(**attributes):
    native.py_library(**attributes)

def py_test(**attributes):
    native.py_test(**attributes)
