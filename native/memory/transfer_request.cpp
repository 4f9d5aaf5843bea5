#include "memory/transfer_request.hpp"

namespace ferry {
namespace {

bool fits(int64_t offset, uint64_t length, uint64_t size) {
  return offset >= 0 && static_cast<uint64_t>(offset) <= size && length <= size - offset;
}

[[noreturn]] void throw_outside(const std::string& prefix, int64_t offset, int64_t length,
                                const char* what, uint64_t size) {
  throw Error(Code::kOutOfRange, prefix + std::to_string(length) + " bytes at offset " +
                                     std::to_string(offset) + " lie outside the " + what + " of " +
                                     std::to_string(size) + " bytes");
}

Plan::Block block_for(Direction direction, uint64_t local, uint64_t remote, uint64_t length) {
  return direction == Direction::kRead ? Plan::Block{remote, local, length}
                                       : Plan::Block{local, remote, length};
}

}  // namespace

void TransferRequest::check_range(int64_t offset, uint64_t nbytes, uint64_t remote_size,
                                  const char* what) {
  if (!fits(offset, nbytes, remote_size)) throw_outside("", offset, nbytes, what, remote_size);
}

void TransferRequest::note_written() const {
  if (direction != Direction::kRead) return;
  for (const Plan::Block& block : plan.blocks()) local.note_written({block.to, block.length});
}

TransferRequest TransferRequest::of_range(Direction direction, Layout local, int64_t offset,
                                          uint64_t remote_size, const char* what) {
  check_range(offset, local.nbytes(), remote_size, what);
  if (direction == Direction::kRead) local.require_disjoint();
  TransferRequest request{direction, std::move(local), {}};
  request.plan.add(block_for(direction, 0, offset, request.local.nbytes()));
  return request;
}

TransferRequest TransferRequest::of_blocks(Direction direction, Layout local, const Blocks& blocks,
                                           uint64_t remote_size, const char* what) {
  size_t count = blocks.local_offsets.size();
  if (blocks.remote_offsets.size() != count ||
      (blocks.lengths.size() != count && blocks.lengths.size() != 1)) {
    throw Error(Code::kInvalid, "the offsets and lengths of a batch differ in number");
  }
  if (direction == Direction::kRead) local.require_disjoint();
  TransferRequest request{direction, std::move(local), {}};
  request.plan.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    int64_t here = blocks.local_offsets[i], there = blocks.remote_offsets[i];
    int64_t length = blocks.lengths[blocks.lengths.size() == 1 ? 0 : i];
    auto name = [i] { return "block " + std::to_string(i) + ": "; };
    if (!fits(here, length, request.local.nbytes())) {
      throw_outside(name(), here, length, "local buffer", request.local.nbytes());
    }
    if (!fits(there, length, remote_size)) throw_outside(name(), there, length, what, remote_size);
    request.plan.add(block_for(direction, here, there, length));
  }
  if (std::optional<uint64_t> offset = request.plan.find_overlap()) {
    throw Error(Code::kInvalid,
                "two blocks overlap in the destination, at offset " + std::to_string(*offset));
  }
  return request;
}

}  // namespace ferry
