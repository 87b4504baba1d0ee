# Builds the same library as tf_accum/native does. docs/bazel.md says how to use it.

load("@installed_cuda//:settings.bzl", "CUDA_ENABLED")
load("@installed_tensorflow//:settings.bzl", "TENSORFLOW_VERSION")
load("//bazel:flags.bzl", "PLAIN_FLAGS", "TENSORFLOW_FLAGS")
load("//bazel:nvcc.bzl", "nvcc_library")

exports_files(["tf_accum/native/cuda.py"])

cc_binary(
    name = "libtf_accum.so",
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":kernels",
        ":ops",
    ],
)

# Nothing calls into these two: they register themselves when the library is loaded.
cc_library(
    name = "ops",
    srcs = glob(["cc/ops/*.cc"]),
    copts = TENSORFLOW_FLAGS,
    linkstatic = True,
    deps = [
        ":rules",
        "@installed_tensorflow//:framework",
    ],
    alwayslink = True,
)

cc_library(
    name = "kernels",
    srcs = glob([
        "cc/kernels/*.cc",
        "cc/kernels/*.h",
    ]),
    copts = TENSORFLOW_FLAGS,
    linkstatic = True,
    local_defines = ["TF_ACCUM_TENSORFLOW_VERSION=" + TENSORFLOW_VERSION] +
                    (["TF_ACCUM_WITH_CUDA"] if CUDA_ENABLED else []),
    deps = [
        ":cpu",
        ":rules",
        ":state",
        "@installed_tensorflow//:framework",
    ] + ([":gpu"] if CUDA_ENABLED else []),
    alwayslink = True,
)

cc_library(
    name = "state",
    srcs = glob(["cc/state/*.cc"]),
    hdrs = glob(["cc/state/*.h"]),
    copts = PLAIN_FLAGS,
    linkopts = ["-pthread"],
    linkstatic = True,
    deps = [
        ":common",
        ":rules",
    ],
)

cc_library(
    name = "cpu",
    srcs = glob(["cc/cpu/*.cc"]),
    hdrs = glob(["cc/cpu/*.h"]),
    copts = PLAIN_FLAGS,
    linkopts = ["-pthread"],
    linkstatic = True,
    deps = [
        ":common",
        ":rules",
    ],
)

nvcc_library(
    name = "gpu",
    srcs = glob(["cc/gpu/*.cu"]),
    hdrs = glob([
        "cc/common/*.h",
        "cc/gpu/*.h",
        "cc/rules/*.h",
    ]),
)

cc_library(
    name = "rules",
    hdrs = glob(["cc/rules/*.h"]),
    deps = [":common"],
)

cc_library(
    name = "common",
    hdrs = glob(["cc/common/*.h"]),
)
