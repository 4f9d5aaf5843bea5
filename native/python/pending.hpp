#pragma once

#include "python/buffer_ref.hpp"

namespace ferry::python {

// Python's handle on an operation that goes on in the background, with the memory that it uses.
// If the handle is dropped, the operation goes on and keeps its memory.
class Pending {
 public:
  Pending(std::shared_ptr<Operation> operation, const char* action, std::string subject,
          std::unique_ptr<BufferRef> buffer_ref = nullptr)
      : operation_(std::move(operation)),
        action_(action),
        subject_(std::move(subject)),
        destination_(buffer_ref ? buffer_ref->share_destination() : nullptr),
        buffer_ref_(buffer_ref ? BufferRef::end_after(*operation_, std::move(buffer_ref))
                               : nullptr) {}
  Pending(Pending&&) = default;
  ~Pending();

  Operation& operation() const { return *operation_; }
  const std::shared_ptr<Operation>& shared() const { return operation_.shared(); }
  // Another handle, for our own use. It does not count as one that could tell the user of a
  // failure.
  Pending share() const;
  bool done();
  bool ends_within(nb::handle timeout);
  // Throws if it failed, or if it has not ended in time.
  void wait(nb::handle timeout);
  bool cancel();

 private:
  Handle<Operation> operation_;
  const char* action_;
  std::string subject_;
  std::shared_ptr<BufferRef::Destination> destination_;
  BufferRef::Shared buffer_ref_;
  bool lost_writes_ = false;
  bool is_users_ = true;
};

}  // namespace ferry::python
