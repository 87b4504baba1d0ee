// Short forms of an Accumulator's calls, with results as plain values.

#ifndef TF_ACCUM_CC_TESTING_CALLS_H_
#define TF_ACCUM_CC_TESTING_CALLS_H_

#include <future>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "cc/state/accumulator.h"
#include "cc/testing/check.h"
#include "cc/testing/host_device.h"

namespace tf_accum::testing {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Numbers = std::vector<double>;

inline BufferPtr Encode(DType dtype, const Numbers& numbers) {
  auto buffer = std::make_shared<HostBuffer>(dtype, numbers.size());
  WithType(dtype, [&](auto type) {
    using T = decltype(type);
    T* out = static_cast<T*>(buffer->data());
    for (double x : numbers) *out++ = Narrow<T>(static_cast<SumOf<T>>(x));
  });
  return buffer;
}

inline Numbers Decode(DType dtype, const BufferPtr& buffer) {
  Numbers numbers(buffer ? buffer->size() : 0);
  WithType(dtype, [&](auto type) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = Widen(static_cast<decltype(type)*>(buffer->data())[i]);
    }
  });
  return numbers;
}

// One take, from before it is queued until its result has been read.
class PendingTake {
 public:
  PendingTake(std::vector<Kind> wanted, int64_t num_required, double timeout,
              cpu::Threads threads = {}) {
    waiter->wanted = std::move(wanted);
    waiter->num_required = num_required;
    waiter->timeout = timeout;
    waiter->device = std::make_unique<HostDevice>(std::move(threads));
    waiter->receive = [this](const TakeResult& taken) {
      result = taken;
      return Status{};
    };
    auto promise = std::make_shared<std::promise<Code>>();
    ended_ = promise->get_future();
    // A second call would throw.
    waiter->done = [promise](const Status& status) {
      promise->set_value(status.code);
    };
  }

  bool EndsWithin(double seconds) const {
    return ended_.wait_for(std::chrono::duration<double>(seconds)) ==
           std::future_status::ready;
  }
  Code Wait() const { return ended_.get(); }

  const std::shared_ptr<Waiter> waiter = std::make_shared<Waiter>();
  TakeResult result;

 private:
  std::shared_future<Code> ended_;
};

struct Stored {
  explicit Stored(Accumulator& accumulator) {
    HostDevice device;
    TF_ACCUM_CHECK(accumulator.Export(device, &header, &sums32, &sums64));
  }

  Status RestoreInto(Accumulator& accumulator) const {
    HostDevice device;
    return accumulator.Import(device, header, {sums32->data(), sums32->size()},
                              {sums64->data(), sums64->size()});
  }

  bool operator==(const Stored& other) const {
    return Fields() == other.Fields();
  }

  SnapshotHeader header;
  BufferPtr sums32, sums64;

 private:
  std::vector<Numbers> Fields() const {
    const Counters& c = header.counters;
    std::vector<Numbers> fields{{c.weight},
                                header.row_weights,
                                Decode(DType::kFloat32, sums32),
                                Decode(DType::kFloat64, sums64)};
    for (const Shape& integers :
         {Shape{c.count, c.dropped, c.global_step}, header.dtypes, header.ranks,
          header.dims, header.kinds, header.row_counts, header.rows}) {
      fields.emplace_back(integers.begin(), integers.end());
    }
    return fields;
  }
};

}  // namespace tf_accum::testing

#endif  // TF_ACCUM_CC_TESTING_CALLS_H_
