"""A repository for the headers and the framework library of the installed TensorFlow."""

load("//bazel:python.bzl", "PYTHON_VARIABLES", "ask_python")

_SCRIPT = """
import json
import tensorflow as tf

print(json.dumps({
    "version": tf.__version__,
    "include": tf.sysconfig.get_include(),
    "folder": tf.sysconfig.get_lib(),
    "defines": [flag[2:] for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")],
    "libraries": [flag[3:] for flag in tf.sysconfig.get_link_flags() if flag.startswith("-l:")],
}))
"""

_BUILD = """
cc_library(
    name = "framework",
    srcs = {libraries},
    hdrs = glob(["include/**"]),
    defines = {defines},
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _installed_tensorflow(repository_ctx):
    found = ask_python(
        repository_ctx,
        _SCRIPT,
        [],
        goal = "import TensorFlow",
        fix = "Set PYTHON_BIN_PATH to the absolute path of the Python that will load the library.",
    )
    repository_ctx.symlink(found["include"], "include")
    for library in found["libraries"]:
        repository_ctx.symlink(found["folder"] + "/" + library, library)
    repository_ctx.file("BUILD", _BUILD.format(**found))
    repository_ctx.file("settings.bzl", "TENSORFLOW_VERSION = %r\n" % found["version"])

installed_tensorflow = repository_rule(
    implementation = _installed_tensorflow,
    environ = PYTHON_VARIABLES,
    local = True,
)
