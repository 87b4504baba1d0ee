// Adds a micro-batch and, if that fills the window, updates the variables in
// the same pass. The caller holds the window's lock. After an error the window
// and the variables are as they were, unless the error is kInternal.

#ifndef TF_ACCUM_CC_STATE_FUSED_UPDATE_H_
#define TF_ACCUM_CC_STATE_FUSED_UPDATE_H_

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "cc/state/window.h"

namespace tf_accum {

// A variable and its optimizer slots, with the dtype and shape of their tensor
// in the window. The caller keeps them locked and unshared.
struct Parameter {
  void* variable = nullptr;
  std::array<void*, kMaxSlots> slots{};
  void* average = nullptr;
  bool decay = false;
};

enum class Clip { kNone, kValue, kNorm, kGlobalNorm };

// The moving average of every variable, taken after each update.
struct Averaging {
  double momentum;
  double overwrite_every;  // Updates; 0 for never.
};

struct UpdateRequest {
  // Null to update with whatever the window holds.
  const MicroBatch* batch = nullptr;
  // The window is full when it reaches either of these.
  int64_t steps = kMaxInt64;
  double weight = 0;

  UpdateRule rule{};  // Less its scale, divisor and clip_value.
  Clip clip = Clip::kNone;
  double clip_limit = 0;
  double loss_scale = 1;  // The gradients were multiplied by this.
  bool skip_non_finite = false;
  bool measure = false;
  std::optional<Averaging> averaging;
  // Whether the rows that a sparse gradient lacks stay, whatever the rule.
  bool lazy = false;
  // Whether the batch's slices are clipped and squared one by one, as Keras
  // does with them. It must then be all that the window gets of those tensors.
  bool keep_slices = false;

  // Called only when the window is full, with which tensors have a gradient.
  // The others need only a variable and an average, and only for averaging.
  std::function<Status(const std::vector<bool>&, std::vector<Parameter>*)>
      acquire;
};

enum class Outcome { kAdded = 0, kUpdated = 1, kSkipped = 2 };

struct UpdateResult {
  Outcome outcome = Outcome::kAdded;
  Counters counters;        // With the micro-batch, before any update.
  double squared_norm = 0;  // Of the unscaled result, if measured.
};

Status AddAndUpdate(Device& device, const UpdateRequest& request,
                    Window* window, UpdateResult* result);

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_FUSED_UPDATE_H_
