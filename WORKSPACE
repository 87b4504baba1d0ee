workspace(name = "tf_accum")

load("//bazel:cuda.bzl", "installed_cuda")
load("//bazel:tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "installed_tensorflow")

installed_cuda(name = "installed_cuda")
