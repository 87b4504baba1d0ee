#include "cc/cpu/instruction_set.h"

#include <atomic>

namespace tf_accum::cpu {
namespace {

std::atomic<InstructionSet>& Current() {
  static std::atomic<InstructionSet> current{AvailableInstructionSets().back()};
  return current;
}

}  // namespace

const char* NameOf(InstructionSet set) {
  static constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(set)];
}

std::vector<InstructionSet> AvailableInstructionSets() {
  std::vector<InstructionSet> sets{InstructionSet::kBaseline};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back(InstructionSet::kAvx512);
  }
#endif
  return sets;
}

InstructionSet CurrentInstructionSet() { return Current().load(); }

bool UseInstructionSet(const std::string& name) {
  for (InstructionSet set : AvailableInstructionSets()) {
    if (name == NameOf(set)) {
      Current().store(set);
      return true;
    }
  }
  return false;
}

}  // namespace tf_accum::cpu
