"""A repository for the installed CUDA toolkit. It looks for one only if TF_ACCUM_CUDA is 1."""

load("//bazel:python.bzl", "PYTHON_VARIABLES", "ask_python")

# The package's own search, so that both builds use one toolkit and one set of flags.
_SCRIPT = """
import json, runpy, sys

cuda = runpy.run_path(sys.argv[1])
nvcc = cuda["find_nvcc"]() or sys.exit("There is no nvcc.")
archive, *linkopts = cuda["runtime_flags"](nvcc)
print(json.dumps({"command": [nvcc, *cuda["FLAGS"]], "archive": archive, "linkopts": linkopts}))
"""

_BUILD = """
cc_library(
    name = "runtime",
    srcs = ["libcudart_static.a"],
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
"""

def _installed_cuda(repository_ctx):
    choice = repository_ctx.os.environ.get("TF_ACCUM_CUDA", "")
    if choice not in ["", "0", "1"]:
        fail("TF_ACCUM_CUDA must be 0, 1 or unset, but is %r." % choice)
    build, command = "", []
    if choice == "1":
        found = ask_python(
            repository_ctx,
            _SCRIPT,
            [repository_ctx.path(Label("//:tf_accum/native/cuda.py"))],
            goal = "find CUDA",
            fix = "Install CUDA 12 or 13, set NVCC, or unset TF_ACCUM_CUDA.",
        )
        repository_ctx.symlink(found["archive"], "libcudart_static.a")
        build, command = _BUILD.format(**found), found["command"]
    repository_ctx.file("BUILD", build)
    repository_ctx.file(
        "settings.bzl",
        "CUDA_ENABLED = %r\nNVCC_COMMAND = %r\n" % (choice == "1", command),
    )

installed_cuda = repository_rule(
    implementation = _installed_cuda,
    environ = PYTHON_VARIABLES + ["CUDA_HOME", "NVCC", "TF_ACCUM_CUDA"],
    local = True,
)
