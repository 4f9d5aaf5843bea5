#pragma once

#include <functional>

#include "base/expiry.hpp"
#include "base/gate.hpp"
#include "base/workers.hpp"
#include "device/bounce.hpp"
#include "device/copy.hpp"
#include "memory/plan.hpp"
#include "memory/streaming_copy.hpp"

namespace ferry {

// What a copy reads: memory of this process, or a peer's that a back end has imported.
struct CopySource {
  Layout layout;
  const ForeignMemory* foreign = kHere;
  Gate* gate = nullptr;  // If set, the memory may be touched only under a pin.
  std::vector<std::shared_ptr<const void>> keepers;
  const DeviceBounce* bounce = nullptr;  // Set if some spans can be read only through it.
};

// Carries out a plan between two layouts, on as many threads as call `step()`. With device memory
// it may wait for a kernel or for a peer, so a reactor must leave it to the workers.
class ParallelCopy : public Job, public std::enable_shared_from_this<ParallelCopy> {
 public:
  // Everything that the params point to must live until `on_end` has been called.
  struct Params {
    const Layout* to;
    std::shared_ptr<const CopySource> from;  // Released before `on_end`.
    Plan* plan;
    Stores stores;
    Gate* gate;  // The destination's gate. The copy ends with kCancelled if it closes.
    // Asked after each piece, and believed before the piece's own error. If it fails, the source
    // may have been put to another use during the copy, so the piece is erased.
    std::function<Status()> check_source;
    // Called once, when no thread is copying any more.
    std::function<void(Status)> on_end;
    // If set, the guard is checked before each store, so a failure leaves every byte old or new.
    SourceGuard guard;
    Expiry expiry;  // No piece is begun once it has passed.
  };

  // The stores that suit a transfer of this size.
  static Stores stores_for(uint64_t nbytes);

  ParallelCopy(Params params, Workers& workers);

  // Copies to the end, with as many workers as pay. `on_end` is not used.
  static Status run(Params params, Workers& workers);
  // Leaves the copy to the workers.
  void start();
  // Starts as many workers as pay. The calling thread must then call `run_inline` until the end.
  void start_inline();
  // Copies until the deadline. If the pieces run out first, polls a moment for `end`.
  void run_inline(const Gate& end, Instant deadline);
  bool step() override;

 private:
  void copy_piece(const Piece& piece);
  void copy_under_pins(Cursor& to, Cursor& from, uint64_t nbytes);
  void copy_and_check(Cursor& to, Cursor& from, uint64_t nbytes);
  void copy_while_guarded(Cursor& to, Cursor& from, uint64_t nbytes);

  Params params_;
  Workers& workers_;
  bool between_devices_ = false;
  unsigned threads_wanted_;
  uint64_t piece_bytes_;
  size_t piece_blocks_;

  std::mutex mutex_;
  bool issuing_ = true;
  unsigned copying_ = 0;
  Status outcome_;
};

}  // namespace ferry
