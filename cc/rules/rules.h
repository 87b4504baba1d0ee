// The list of rules. The op's definition and both backends are made from it.
// Holds no state.

#ifndef TF_ACCUM_CC_RULES_RULES_H_
#define TF_ACCUM_CC_RULES_RULES_H_

#include <string>
#include <string_view>
#include <vector>

#include "cc/rules/adagrad.h"
#include "cc/rules/adam.h"
#include "cc/rules/lion.h"
#include "cc/rules/rmsprop.h"
#include "cc/rules/sgd.h"

namespace tf_accum::rules {

// Calls f(name, blank rule) for each. Stored graphs hold the names.
template <typename T, typename F>
void ForEach(const F& f) {
  f("sgd", Sgd<T, false, false>{});
  f("momentum", Sgd<T, true, false>{});
  f("nesterov", Sgd<T, true, true>{});
  f("adam", Adam<T, false>{});
  f("amsgrad", Adam<T, true>{});
  f("rmsprop", Rmsprop<T, false, false>{});
  f("rmsprop_momentum", Rmsprop<T, true, false>{});
  f("rmsprop_centered", Rmsprop<T, false, true>{});
  f("rmsprop_momentum_centered", Rmsprop<T, true, true>{});
  f("adagrad", Adagrad<T>{});
  f("lion", Lion<T>{});
}

// Calls `f` with the rule that `update` names, made from its numbers.
template <typename T, typename F>
void With(const UpdateRule& update, const F& f) {
  ForEach<T>([&](std::string_view name, auto blank) {
    if (name == update.name) f(decltype(blank)(update));
  });
}

inline std::vector<std::string_view> Names() {
  std::vector<std::string_view> names;
  ForEach<float>([&](std::string_view name, auto) { names.push_back(name); });
  return names;
}

// What a rule's static members say of one update. See cc/rules/rule.h.
struct Facts {
  int slots = 0;
  bool ignores_zeros = false;
  std::string fault;
};

inline Facts FactsOf(const UpdateRule& update) {
  Facts facts;
  With<float>(update, [&](auto rule) {
    using R = decltype(rule);
    static_assert(R::kSlots <= kMaxSlots);
    facts = {R::kSlots, R::IgnoresZeros(update), R::Fault(update)};
  });
  return facts;
}

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_RULES_H_
