#pragma once

#include <memory>

#include "base/gate.hpp"
#include "base/unique_fd.hpp"
#include "memory/layout.hpp"

namespace ferry {

// Memory that its user has registered, and so will keep and use again. Only such memory is
// worth what it costs to register it with a vendor's library, which is done at its first use.
class RegisteredMemory {
 public:
  // Use it only under a pin.
  class Range final : public Gate {
   public:
    explicit Range(const Span& span) : base(span.base), nbytes(span.nbytes), device(span.device) {}

    // Runs `add` at the first call, and says whether that succeeded. If so, `remove` runs once the
    // registration has ended.
    bool add_to_library(const std::function<void()>& add, std::function<void()> remove);

    std::byte* const base;
    const uint64_t nbytes;
    const Device device;

   private:
    friend class RegisteredMemory;

    std::once_flag tried_;
    std::function<void()> remove_;
  };

  // Null unless one registered range holds all of these bytes.
  static std::shared_ptr<Range> range_holding(const void* memory, uint64_t nbytes);

  // Takes the contiguous spans, except those that overlap an earlier registration.
  explicit RegisteredMemory(const Layout& layout);
  RegisteredMemory(const RegisteredMemory&) = delete;
  RegisteredMemory& operator=(const RegisteredMemory&) = delete;
  ~RegisteredMemory() { end(); }

  // Returns once no library knows the memory any more.
  void end();

 private:
  const ForkGeneration generation_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Range>> ranges_;
};

}  // namespace ferry
