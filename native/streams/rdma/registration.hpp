#pragma once

#include "streams/rdma/domain.hpp"

namespace ferry::rdma {

// Adjacent bytes of one array, or of several that touch.
struct Range {
  uint64_t low;
  uint64_t high;
  Device device;
  bool raw = false;

  uint64_t nbytes() const { return high - low; }
};

// Memory that one port can reach for as long as this object lives.
class Registration {
 public:
  enum Access { kPeerReads, kPortWrites };
  enum Owner { kOurs, kUsers };

  // The port knows the first byte by `address`, which must have the same place in its page. Throws
  // kPathRefused with the reason.
  Registration(std::shared_ptr<Domain> domain, const Range& range, uint64_t address, Access access,
               Owner owner = kUsers);
  ~Registration();

  uint32_t local_key() const { return mr_->lkey; }
  uint32_t remote_key() const { return mr_->rkey; }

 private:
  const std::shared_ptr<Domain> domain_;
  verbs::Mr* mr_ = nullptr;
  uint64_t charge_ = 0;
};

// The most of users' memory that this process registers at a time.
uint64_t registration_budget();

}  // namespace ferry::rdma
