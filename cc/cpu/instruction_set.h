// Chooses among the vector instruction sets at run time. The choice is one
// process-wide atomic; all functions are thread-safe.

#ifndef TF_ACCUM_CC_CPU_INSTRUCTION_SET_H_
#define TF_ACCUM_CC_CPU_INSTRUCTION_SET_H_

#include <string>
#include <vector>

namespace tf_accum::cpu {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

const char* NameOf(InstructionSet set);

// What this CPU can run, best last.
std::vector<InstructionSet> AvailableInstructionSets();

// The best available one, unless UseInstructionSet chose another.
InstructionSet CurrentInstructionSet();

// False, with nothing changed, if no available set has that name.
bool UseInstructionSet(const std::string& name);

// RunAs(set, f) runs a copy of `f`, and of all that it calls, that was compiled
// for `set`. Attributes rather than per-file compiler flags do this, because
// the linker could otherwise pick an AVX copy of an inline function for
// everyone.
#if defined(__x86_64__)
#ifdef __clang__
#define TF_ACCUM_AVX512 "avx512f,avx512bw,avx512dq,avx512vl"
#else
#define TF_ACCUM_AVX512 \
  "avx512f,avx512bw,avx512dq,avx512vl,prefer-vector-width=512"
#endif
template <typename F>
__attribute__((target(TF_ACCUM_AVX512), flatten)) void RunAvx512(const F& f) {
  f();
}
template <typename F>
__attribute__((target("avx2"), flatten)) void RunAvx2(const F& f) {
  f();
}
#endif

template <typename F>
void RunAs([[maybe_unused]] InstructionSet set, const F& f) {
#if defined(__x86_64__)
  if (set == InstructionSet::kAvx512) return RunAvx512(f);
  if (set == InstructionSet::kAvx2) return RunAvx2(f);
#endif
  f();
}

}  // namespace tf_accum::cpu

#endif  // TF_ACCUM_CC_CPU_INSTRUCTION_SET_H_
