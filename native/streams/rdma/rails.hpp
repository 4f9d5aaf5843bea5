#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "streams/rdma/domain.hpp"

namespace ferry::rdma {

// Reads of the peer's memory that go over one rail, in order.
struct Batch {
  enum State {
    kPending,
    kLanded,
    kRefused,      // The peer has revoked a key.
    kInterrupted,  // Its rail has broken, and touches its memory no more.
  };
  struct Slice {
    uint64_t to, from;
    uint32_t local_key, remote_key, nbytes;
  };

  // Appends one read, in slices that are short enough to show progress.
  void add(uint64_t to, uint32_t local_key, uint64_t from, uint32_t remote_key, uint64_t nbytes);

  std::vector<Slice> slices;
  uint64_t nbytes = 0;
  bool direct = false;  // It lands in a user's memory.
  std::atomic<State> state{kPending};
  std::atomic<uint64_t> landed_bytes{0};
  size_t posted = 0, landed = 0;  // The lock of `Rails` guards these.
};

// The queue pairs of one connection, one for each pair of ports. A rail breaks when its link fails,
// a key is revoked or a read is cancelled. The two ends then make it anew, by telling each other
// their `states`. Any thread may call any method, and none calls back.
class Rails : public std::enable_shared_from_this<Rails> {
 public:
  // What one end says of a rail. The higher generation wins.
  struct State {
    uint32_t generation = 0;
    QueuePair::Address queue;  // Its number is 0 while the rail rests after failures.
    uint16_t connected = 0;
    uint16_t failures = 0;
  };
  // The two ports of a rail, and a read that shows whether it works.
  struct Pair {
    size_t ours, theirs;
    std::shared_ptr<Domain> domain;
    PortAddress peer;
    Batch::Slice probe;
  };
  struct Choice {
    size_t rail, ours, theirs;
  };
  // The ports that a read should use for as long as one of them works.
  struct Preference {
    PortSet ours = ~0, theirs = ~0;
  };

  explicit Rails(uint8_t traffic_class);

  void start(std::vector<Pair> pairs, std::string peer_name);
  // Readable when the connection should look again for a reason other than a completion.
  int fd() const { return event_.get(); }
  // Our states, if the peer has yet to be told of them.
  std::optional<std::vector<State>> take_states();
  void hear(std::span<const State> theirs);

  // The least loaded of the live rails, unless all are full.
  std::optional<Choice> choose(Preference preference);
  size_t live_count();
  // Why no rail works. Empty while one does, or soon may.
  std::string why_down();
  // Whether some rail has failed since it last worked.
  bool has_failed();
  void post(size_t rail, const std::shared_ptr<Batch>& batch);
  // Once this returns, the batch touches no memory. No peer can delay the call.
  void withdraw(Batch& batch);

  // Takes the completions. True if a batch has moved, or a rail changed, since the last call.
  bool progress();
  // Call it before sleeping, and `take_events` after waking.
  void arm();
  void take_events();
  // Fails the rails that have stalled, and tries the resting ones again when their time has come.
  void check_clocks();
  void close();

 private:
  enum class Phase { kResting, kOffered, kConnecting, kConnected, kProbing, kLive };
  struct Rail {
    Pair pair;
    State state;
    Phase phase = Phase::kResting;
    bool peer_connected = false;
    std::shared_ptr<QueuePair> queue;
    std::deque<std::shared_ptr<Batch>> batches;
    size_t posted_batches = 0;
    uint32_t posted = 0;
    uint64_t load = 0;
    Instant retry_at;
    Instant moved_at;  // The last completion, or the post that found it idle.
    std::string why_down;
  };

  void renew(Rail& rail, uint32_t generation, bool rests);
  void fail(Rail& rail, const std::string& why);
  void set_failures(Rail& rail, uint16_t failures);
  void drop_queue(Rail& rail);
  void connect(Rail& rail, QueuePair::Address peer);
  void probe_if_ready(Rail& rail);
  void fill(Rail& rail);
  void take_completions();
  void complete(Rail& rail, int status);
  // The peer is told of a change, and `wake` only has the reader look at its batches.
  void note_change();
  void wake();

  const uint8_t traffic_class_;
  const UniqueFd event_;
  std::mutex mutex_;
  std::string peer_name_;
  std::vector<Rail> rails_;
  std::vector<std::shared_ptr<Domain>> domains_;
  bool closed_ = false;
  bool untold_ = false;
  bool changed_ = false;
};

}  // namespace ferry::rdma
