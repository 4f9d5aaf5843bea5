#include "collectives/rounds.hpp"

#include "base/codec.hpp"

namespace ferry {
namespace {

// With its header, an opening stays small enough to be sent before its receive is posted.
constexpr size_t kMaxInlineBytes = 64 * KiB - Rounds::kHeaderBytes;
constexpr size_t kMinInlineBytes = 1 * KiB;
// Sending a whole tensor to every peer saves a round, which is worth about this much copying.
constexpr size_t kInlineBytesForAll = 192 * KiB;

size_t inline_bytes_for(size_t ranks) {
  // An all-to-all opens with two sizes for each rank.
  size_t table = 2 * sizeof(uint64_t) * ranks;
  return std::min(std::max({kInlineBytesForAll / ranks, kMinInlineBytes, table}), kMaxInlineBytes);
}

std::string call_in(std::string_view header) {
  return printable(header.substr(0, header.find_last_not_of(' ') + 1));
}

}  // namespace

Rounds::Rounds(size_t rank, size_t size)
    : rank_(rank),
      size_(size),
      inline_bytes_(inline_bytes_for(size)),
      inboxes_(allocate_private(size * (kHeaderBytes + inline_bytes_))) {
  for (size_t step = 1; step < size; ++step) peers_.push_back((rank + step) % size);
}

std::span<const Bytes> Rounds::open(std::string_view header, std::span<const Bytes> payloads,
                                    std::span<const size_t> expected) {
  if (header.size() != kHeaderBytes || payloads.size() != size_ || expected.size() != size_)
    throw Error(Code::kInvalid, "an opening needs a whole header, and a payload for each rank");
  progress.opened = true;
  progress.in_step = false;
  openings_.clear();
  answers_.clear();
  size_t room = kHeaderBytes + inline_bytes_;
  for (size_t peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    openings_.push_back({peer, payloads[peer], header});
    answers_.push_back({peer, {inboxes_.get() + peer * room, room}});
  }
  exchange(Phase::kOpening, openings_, answers_);
  payloads_.assign(payloads.begin(), payloads.end());
  for (const Part& answer : answers_) {
    std::string_view theirs(reinterpret_cast<const char*>(answer.bytes.data()), kHeaderBytes);
    if (answer.arrived >= kHeaderBytes && theirs != header) {
      progress.in_step = true;  // Every rank raises this right after the opening.
      throw Error(Code::kInvalid, "the ranks disagree: rank " + std::to_string(rank_) + " called " +
                                      call_in(header) + ", and rank " +
                                      std::to_string(answer.peer) + " called " + call_in(theirs));
    }
    require_size(answer, kHeaderBytes + expected[answer.peer]);
    payloads_[answer.peer] = answer.bytes.subspan(kHeaderBytes, expected[answer.peer]);
    progress.received += expected[answer.peer];
  }
  return payloads_;
}

void Rounds::transfer(std::vector<Part>& sends, std::vector<Part>& receives) {
  for (auto* parts : {&sends, &receives})
    std::erase_if(*parts, [](const Part& part) { return part.bytes.empty(); });
  if (!sends.empty() || !receives.empty()) exchange(Phase::kData, sends, receives);
  for (const Part& part : receives) {
    require_size(part, part.bytes.size());
    progress.received += part.arrived;
  }
  sends.clear();
  receives.clear();
}

void Rounds::require_size(const Part& part, uint64_t expected) {
  if (part.arrived == expected) return;
  progress.culprit = part.peer;
  throw Error(Code::kPeerLost, "it broke the protocol with a message of " +
                                   std::to_string(part.arrived) + " bytes, not " +
                                   std::to_string(expected));
}

}  // namespace ferry
