#!/usr/bin/env bash
# Builds the op library with Bazel and runs the op tests against that build.
#
#     [BAZEL=bazel] [PYTHON_BIN_PATH=python3] [TF_ACCUM_CUDA=1] bazel/test.sh [--offline] [FLAG...]
#
# Flags go to `bazel build`. docs/bazel.md says more.
set -euo pipefail

fail() {
  echo "bazel/test.sh: $*" >&2
  exit 1
}

# Keeps symbolic links, because a virtual environment's Python is one.
locate() {
  local path
  path=$(command -v "$1") && realpath --no-symlinks "$path"
}

bazel=$(locate "${BAZEL:-bazel}") ||
  fail "${BAZEL:-bazel} is not a program. Install Bazel, or set BAZEL."
python=$(locate "${PYTHON_BIN_PATH:-python3}") ||
  fail "${PYTHON_BIN_PATH:-python3} is not a program. Set PYTHON_BIN_PATH."
export PYTHON_BIN_PATH=$python
cd "$(dirname "$0")/.."

version=$("$bazel" --version)
# Debian's Bazel 4 calls itself "no_version".
major=4
if [[ $version =~ bazel\ ([0-9]+) ]]; then major=${BASH_REMATCH[1]}; fi

flags=()
if ((major >= 7)); then flags+=(--noenable_bzlmod); fi
if ((major >= 8)); then flags+=(--enable_workspace); fi
if [[ ${1:-} == --offline ]]; then
  shift
  source bazel/offline/flags.sh
fi

echo "Building with $version" >&2
# Batch mode leaves no server behind, and so always looks afresh for TensorFlow.
"$bazel" --batch build "${flags[@]}" "$@" //:libtf_accum.so
TF_ACCUM_LIBRARY=$PWD/bazel-bin/libtf_accum.so "$python" -m pytest tests/ops
