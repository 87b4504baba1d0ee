# Sourced by `bazel/test.sh --offline`. Bazel downloads a few rule sets of its own before it builds
# anything, so this adds to `flags` a local replacement for each.

replace() {
  [[ -d $2 ]] || fail "--offline needs $2. Install Debian's package $3."
  flags+=("--override_repository=$1=$2")
}

flags+=(--experimental_repository_disable_download)
replace rules_java /usr/share/bazel/rules/java bazel-rules-java
if ((major < 7)); then
  # Debian's rules_cc is too new for Debian's Bazel.
  flags+=("--override_repository=rules_cc=$PWD/bazel/offline/rules_cc")
else
  replace rules_cc /usr/share/bazel/rules/cc bazel-rules-cc
  replace bazel_skylib /usr/share/bazel/tools/skylib bazel-skylib
  flags+=("--override_repository=rules_python=$PWD/bazel/offline/rules_python")
fi
