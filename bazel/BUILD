# Makes this folder a package, so that its .bzl files can be loaded.
