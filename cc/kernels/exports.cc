// What Python learns from the library without running an op, which would start
// TensorFlow's devices. Returned strings live as long as the library.

#include <cstddef>
#include <vector>

#include "cc/cpu/instruction_set.h"
#include "tensorflow/core/public/version.h"

// TensorFlow's headers do not name their release, so the build passes it in.
// Without it, the GraphDef version still tells minor releases apart.
#ifndef TF_ACCUM_TENSORFLOW_VERSION
#define TF_ACCUM_TENSORFLOW_VERSION
#endif

#define TF_ACCUM_QUOTE_TOKENS(...) #__VA_ARGS__
#define TF_ACCUM_QUOTE(...) TF_ACCUM_QUOTE_TOKENS(__VA_ARGS__)
#define TF_ACCUM_RELEASE TF_ACCUM_QUOTE(TF_ACCUM_TENSORFLOW_VERSION)
#define TF_ACCUM_GRAPH_DEF TF_ACCUM_QUOTE(TF_GRAPH_DEF_VERSION)

#pragma GCC visibility push(default)
extern "C" {

// tf_accum/native/stamp.py finds this in the file before it is loaded. Raise
// the interface, there too, whenever the package comes to need a newer library.
extern const char tf_accum_stamp[] =
    "tf_accum stamp: tensorflow=" TF_ACCUM_RELEASE
    " graph_def=" TF_ACCUM_GRAPH_DEF " interface=2";

bool tf_accum_has_gpu_kernels() {
#ifdef TF_ACCUM_WITH_CUDA
  return true;
#else
  return false;
#endif
}

const char* tf_accum_current_instruction_set() {
  return tf_accum::cpu::NameOf(tf_accum::cpu::CurrentInstructionSet());
}

// Null past the last one that this CPU has.
const char* tf_accum_available_instruction_set(size_t index) {
  const auto sets = tf_accum::cpu::AvailableInstructionSets();
  return index < sets.size() ? tf_accum::cpu::NameOf(sets[index]) : nullptr;
}

bool tf_accum_use_instruction_set(const char* name) {
  return tf_accum::cpu::UseInstructionSet(name);
}

}  // extern "C"
#pragma GCC visibility pop
