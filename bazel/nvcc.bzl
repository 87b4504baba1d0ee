"""Compiles CUDA sources."""

load("@installed_cuda//:settings.bzl", "CUDA_ENABLED", "NVCC_COMMAND")

def _quoted(word):
    return "'%s'" % word.replace("'", "'\\''").replace("$", "$$")

def nvcc_library(name, srcs, hdrs):
    """A cc_library of `srcs`, which may include `hdrs`. Defines nothing without CUDA."""
    if not CUDA_ENABLED:
        return
    nvcc = " ".join([_quoted(word) for word in NVCC_COMMAND])
    objects = [source + ".pic.o" for source in srcs]
    for source, out in zip(srcs, objects):
        native.genrule(
            name = "compile_" + source,
            srcs = [source] + hdrs,
            outs = [out],
            cmd = "%s -I. -c $(location %s) -o $@" % (nvcc, source),
        )
    native.cc_library(
        name = name,
        srcs = objects,
        hdrs = hdrs,
        linkstatic = True,
        deps = ["@installed_cuda//:runtime"],
    )
