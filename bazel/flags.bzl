"""The compiler flags of tf_accum/native/toolchain.py. A test keeps the two the same."""

_COMMON_FLAGS = [
    "-std=c++17",
    "-fPIC",
    "-DNDEBUG",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]

PLAIN_FLAGS = _COMMON_FLAGS + ["-O3"]

TENSORFLOW_FLAGS = _COMMON_FLAGS + ["-O2", "-w"]
