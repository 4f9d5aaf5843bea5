#pragma once

#include "addressing/address_batch.hpp"
#include "addressing/compound_op.hpp"

namespace ferry {

// Some open regions of one peer by address, and the batches that move across them. A map never
// changes, so any thread may use it.
class RegionMap {
 public:
  struct Entry {
    uint64_t start;
    uint64_t end;
    std::shared_ptr<Remote> remote;
  };
  struct Options {
    std::optional<std::string> notification;
    Duration timeout;
    bool blocking = false;                     // The caller will wait, and makes progress inline.
    std::shared_ptr<UnseenFailures> failures;  // Where a background failure is reported, if at all.
  };

  // The entries rise at both ends. `inbox` takes the peer's notifications, and may be null.
  RegionMap(std::vector<Entry> entries, std::shared_ptr<Remote> inbox)
      : entries_(std::move(entries)), inbox_(std::move(inbox)) {}

  // Copies a read of one block on the calling thread, if that needs nothing of the peer or of a
  // device. If it returns false, `start` does the read or says why it cannot.
  bool try_read_directly(const AddressBatch& batch) const;
  // Waits for no peer, beyond a few microseconds of polling. With nothing started, it throws
  // kLinkDown if the map lacks a region or a connection has ended. Unless it is `blocking`, the
  // result is a `CompoundOp`.
  std::shared_ptr<Operation> start(const AddressBatch& batch, Options options) const;

 private:
  // A transfer for each region of a batch. None has started.
  struct Parts {
    std::vector<std::shared_ptr<Transfer>> transfers;
    Duration inline_time{};
  };

  const Entry* holding(const AddressBlock& block) const;
  Parts parts_of(const AddressBatch& batch, const Options& options) const;

  const std::vector<Entry> entries_;
  const std::shared_ptr<Remote> inbox_;
};

}  // namespace ferry
