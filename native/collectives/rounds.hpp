#pragma once

// The messages of one collective call: an opening between all ranks, and then its data.
//
// Every rank sees every opening, so all reach the same verdict on whether their calls agree, before
// any tensor has changed. Small payloads ride in the opening, and such a call takes one round.

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "memory/allocate.hpp"
#include "memory/layout.hpp"

namespace ferry {

using Bytes = std::span<std::byte>;

// One message to or from another rank.
struct Part {
  size_t peer;
  Bytes bytes;
  std::string_view header = {};  // Sent ahead of the bytes.
  uint64_t arrived = 0;          // The size of a message that has been received.
};

// Makes one call at a time. The size of its group is fixed.
class Rounds {
 public:
  enum class Phase { kOpening, kData };

  // What the current call has done so far.
  struct Progress {
    bool opened = false;
    bool in_step = true;  // If the call fails now, the ranks can go on to the next one.
    uint64_t received = 0;
    std::optional<size_t> culprit;  // The rank whose message has failed.
  };

  static constexpr size_t kHeaderBytes = 256;

  Rounds(size_t rank, size_t size);
  virtual ~Rounds() = default;

  size_t rank() const { return rank_; }
  size_t size() const { return size_; }
  // Each rank starts with its successor, so that they do not all turn to the same one.
  const std::vector<size_t>& peers() const { return peers_; }
  // The most that an opening can carry.
  size_t inline_bytes() const { return inline_bytes_; }

  // Sends each rank its payload, and returns theirs, which last until the next call. The header
  // must imply the `expected` size of each. The lists have an entry for every rank.
  std::span<const Bytes> open(std::string_view header, std::span<const Bytes> payloads,
                              std::span<const size_t> expected);
  // Exchanges messages, which match in order between two ranks, and empties the lists. Empty parts
  // are skipped.
  void transfer(std::vector<Part>& sends, std::vector<Part>& receives);

  Progress progress;

 protected:
  // Moves all the parts at once. A failure cancels the rest, and sets the culprit if there is one.
  virtual void exchange(Phase phase, std::span<const Part> sends, std::span<Part> receives) = 0;

 private:
  void require_size(const Part& part, uint64_t expected);

  const size_t rank_, size_, inline_bytes_;
  const std::shared_ptr<std::byte> inboxes_;
  std::vector<size_t> peers_;
  // These are members so that a small call allocates nothing.
  std::vector<Part> openings_, answers_;
  std::vector<Bytes> payloads_;
};

}  // namespace ferry
