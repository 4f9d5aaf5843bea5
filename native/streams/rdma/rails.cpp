#include "streams/rdma/rails.hpp"

#include <sys/eventfd.h>

#include "base/codec.hpp"
#include "base/log.hpp"
#include "base/threads.hpp"

namespace ferry::rdma {
namespace {

constexpr uint64_t kMaxSliceBytes = 256 * KiB;
// These limits keep a fast link busy, and leave little on one that turns out slow or dead.
constexpr uint64_t kMaxLoad = 16 * MiB;
constexpr size_t kMaxBatches = 64;
// One failure may be a congested network's.
constexpr uint16_t kFailuresUntilDown = 2;

// A port should fail its reads well before this, but soft-RoCE may never do so.
constexpr Duration kStallTime = std::chrono::seconds(4);

Duration rest_after(uint16_t failures) {
  return std::chrono::seconds(1 << std::min(failures - kFailuresUntilDown, 2));
}

}  // namespace

void Batch::add(uint64_t to, uint32_t local_key, uint64_t from, uint32_t remote_key,
                uint64_t length) {
  nbytes += length;
  for (uint64_t done = 0; done < length; done += kMaxSliceBytes) {
    slices.push_back({to + done, from + done, local_key, remote_key,
                      static_cast<uint32_t>(std::min(length - done, kMaxSliceBytes))});
  }
}

Rails::Rails(uint8_t traffic_class)
    : traffic_class_(traffic_class),
      event_(UniqueFd::open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
  if (!event_) throw_errno("eventfd");
}

void Rails::start(std::vector<Pair> pairs, std::string peer_name) {
  std::lock_guard lock(mutex_);
  peer_name_ = std::move(peer_name);
  for (Pair& pair : pairs) {
    if (std::ranges::count(domains_, pair.domain) == 0) domains_.push_back(pair.domain);
    rails_.push_back({std::move(pair)});
  }
  for (Rail& rail : rails_) renew(rail, 1, false);
}

void Rails::note_change() {
  untold_ = true;
  wake();
}

void Rails::wake() {
  changed_ = true;
  eventfd_write(event_.get(), 1);
}

void Rails::drop_queue(Rail& rail) {
  rail.queue.reset();
  for (const auto& batch : std::exchange(rail.batches, {})) {
    if (batch->state == Batch::kPending) batch->state = Batch::kInterrupted;
  }
  rail.posted_batches = rail.posted = rail.load = 0;
  rail.phase = Phase::kResting;
  rail.peer_connected = false;
}

void Rails::renew(Rail& rail, uint32_t generation, bool rests) {
  drop_queue(rail);
  rail.state = {.generation = generation, .failures = rail.state.failures};
  note_change();
  if (rests) {
    rail.retry_at = now() + rest_after(std::max(rail.state.failures, kFailuresUntilDown));
    return;
  }
  Status made = attempt([&] { rail.queue = std::make_shared<QueuePair>(rail.pair.domain); });
  if (!made.ok()) return fail(rail, made.cause);
  rail.state.queue = rail.queue->address();
  rail.phase = Phase::kOffered;
}

void Rails::fail(Rail& rail, const std::string& why) {
  rail.pair.domain->posts.count_error(Code::kPeerLost);
  rail.why_down = rail.pair.domain->port().name + ": " + why;
  if (rail.state.failures < UINT16_MAX) set_failures(rail, rail.state.failures + 1);
  renew(rail, rail.state.generation + 1, rail.state.failures >= kFailuresUntilDown);
}

// Both ends share the count, and each logs a change, whichever of them has found it.
void Rails::set_failures(Rail& rail, uint16_t failures) {
  bool was_down = std::exchange(rail.state.failures, failures) >= kFailuresUntilDown;
  if (was_down == (failures >= kFailuresUntilDown)) return;
  if (was_down) {
    log(Level::kInfo,
        "the RDMA link to " + peer_name_ + " over " + rail.pair.domain->port().name + " is back");
  } else {
    log(Level::kWarning, "an RDMA link to " + peer_name_ + " is down: " + rail.why_down);
  }
}

std::optional<std::vector<Rails::State>> Rails::take_states() {
  std::lock_guard lock(mutex_);
  if (!std::exchange(untold_, false)) return std::nullopt;
  std::vector<State> states;
  for (const Rail& rail : rails_) states.push_back(rail.state);
  return states;
}

void Rails::hear(std::span<const State> all) {
  std::lock_guard lock(mutex_);
  if (all.size() != rails_.size()) throw_malformed("it has another number of RDMA rails");
  // A read that has landed or been refused must not count as interrupted.
  take_completions();
  for (size_t i = 0; i < all.size(); ++i) {
    Rail& rail = rails_[i];
    const State& theirs = all[i];
    bool rests = theirs.queue.number == 0;
    if (theirs.generation > rail.state.generation ||
        (theirs.generation == rail.state.generation && rests && rail.queue)) {
      if (theirs.failures > rail.state.failures && rail.why_down.empty())
        rail.why_down = rail.pair.domain->port().name + ": the peer's reads get no answer";
      set_failures(rail, theirs.failures);
      renew(rail, theirs.generation, rests);
    }
    if (theirs.generation != rail.state.generation) continue;
    if (rail.phase == Phase::kOffered) connect(rail, theirs.queue);
    rail.peer_connected = theirs.connected;
    probe_if_ready(rail);
  }
}

// A thread of its own connects, because a dead link makes that wait.
void Rails::connect(Rail& rail, QueuePair::Address peer) {
  rail.phase = Phase::kConnecting;
  auto work = [weak = weak_from_this(), index = &rail - rails_.data(), queue = rail.queue,
               port = rail.pair.peer, peer, traffic_class = traffic_class_]() mutable {
    Status connected = attempt([&] { queue->connect(port, peer, traffic_class); });
    std::shared_ptr<Rails> self = weak.lock();
    if (!self) return;
    std::lock_guard lock(self->mutex_);
    // From here on the rail must be the only owner, so that dropping the queue stops it.
    if (self->closed_ || self->rails_[index].queue != std::exchange(queue, nullptr)) return;
    Rail& rail = self->rails_[index];
    if (!connected.ok()) return self->fail(rail, connected.cause);
    rail.phase = Phase::kConnected;
    rail.state.connected = 1;
    self->note_change();
    self->probe_if_ready(rail);
  };
  Status started = attempt([&] { start_thread("ferry-rdma", std::move(work)).detach(); });
  if (!started.ok()) fail(rail, started.cause);
}

void Rails::probe_if_ready(Rail& rail) {
  if (rail.phase != Phase::kConnected || !rail.peer_connected) return;
  rail.phase = Phase::kProbing;
  rail.batches.push_back(std::make_shared<Batch>());
  rail.batches.back()->slices = {rail.pair.probe};
  fill(rail);
}

std::optional<Rails::Choice> Rails::choose(Preference preference) {
  std::lock_guard lock(mutex_);
  auto rank = [&](const Rail& rail) {
    int far =
        !(preference.ours >> rail.pair.ours & 1) + !(preference.theirs >> rail.pair.theirs & 1);
    bool full = rail.load >= kMaxLoad || rail.batches.size() >= kMaxBatches;
    return std::tuple(rail.phase != Phase::kLive, far, full, rail.load);
  };
  auto best = std::ranges::min_element(rails_, {}, rank);
  if (best == rails_.end() || best->phase != Phase::kLive || std::get<2>(rank(*best)))
    return std::nullopt;
  return Choice{static_cast<size_t>(best - rails_.begin()), best->pair.ours, best->pair.theirs};
}

size_t Rails::live_count() {
  std::lock_guard lock(mutex_);
  return std::ranges::count(rails_, Phase::kLive, &Rail::phase);
}

std::string Rails::why_down() {
  std::lock_guard lock(mutex_);
  if (closed_) return "the connection has ended";
  std::string causes;
  for (const Rail& rail : rails_) {
    if (rail.state.failures < kFailuresUntilDown) return {};
    causes += (causes.empty() ? "" : "; ") + rail.why_down;
  }
  return causes.empty() ? causes
                        : "the peer answers over tcp, but no RDMA read works (" + causes + ")";
}

bool Rails::has_failed() {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(rails_, [](const Rail& rail) { return rail.state.failures > 0; });
}

void Rails::post(size_t index, const std::shared_ptr<Batch>& batch) {
  std::lock_guard lock(mutex_);
  if (closed_ || rails_[index].phase != Phase::kLive) {
    batch->state = Batch::kInterrupted;
    return wake();
  }
  Rail& rail = rails_[index];
  rail.batches.push_back(batch);
  rail.load += batch->nbytes;
  fill(rail);
}

void Rails::fill(Rail& rail) {
  std::array<verbs::SendWr, kQueueDepth> requests;
  std::array<verbs::Sge, kQueueDepth> places;
  uint64_t id = static_cast<uint64_t>(&rail - rails_.data()) << 32 | rail.state.generation;
  size_t count = 0;
  if (rail.posted == 0 && !rail.batches.empty()) rail.moved_at = now();
  for (; rail.posted < kQueueDepth && rail.posted_batches < rail.batches.size(); ++count) {
    Batch& batch = *rail.batches[rail.posted_batches];
    const Batch::Slice& slice = batch.slices[batch.posted];
    rail.posted_batches += ++batch.posted == batch.slices.size();
    ++rail.posted;
    places[count] = {slice.to, slice.nbytes, slice.local_key};
    requests[count] = {.wr_id = id,
                       .sg_list = &places[count],
                       .num_sge = 1,
                       .opcode = verbs::kRdmaRead,
                       .remote_addr = slice.from,
                       .rkey = slice.remote_key};
    if (count > 0) requests[count - 1].next = &requests[count];
  }
  if (count > 0 && !rail.queue->post(requests[0])) fail(rail, "ibv_post_send failed");
}

void Rails::withdraw(Batch& batch) {
  std::lock_guard lock(mutex_);
  take_completions();
  for (Rail& rail : rails_) {
    auto found = std::ranges::find(rail.batches, &batch, &std::shared_ptr<Batch>::get);
    if (found == rail.batches.end()) continue;
    if (batch.posted > 0) return renew(rail, rail.state.generation + 1, false);
    rail.load -= batch.nbytes;
    batch.state = Batch::kInterrupted;
    rail.batches.erase(found);
    return wake();
  }
}

void Rails::complete(Rail& rail, int status) {
  if (status == verbs::kRemoteAccessError && rail.phase == Phase::kLive) {
    std::shared_ptr<Batch> refused = rail.batches.front();
    // The batch may show its end only once the queue pair has stopped.
    rail.queue.reset();
    refused->state = Batch::kRefused;
    return renew(rail, rail.state.generation + 1, false);
  }
  // The peer's read of a key that we have revoked breaks our end too.
  if (status == verbs::kFlushed) return renew(rail, rail.state.generation + 1, false);
  if (status != verbs::kSuccess) return fail(rail, verbs::library().ibv_wc_status_str(status));

  Batch& batch = *rail.batches.front();
  uint32_t nbytes = batch.slices[batch.landed].nbytes;
  --rail.posted;
  rail.moved_at = now();
  changed_ = true;
  if (rail.phase == Phase::kProbing) {
    set_failures(rail, 0);
    rail.why_down.clear();
    rail.phase = Phase::kLive;
  } else {
    (batch.direct ? rail.pair.domain->direct : rail.pair.domain->staged).count(1, nbytes);
    batch.landed_bytes += nbytes;
    rail.load -= nbytes;
  }
  if (++batch.landed < batch.slices.size()) return;
  batch.state = Batch::kLanded;
  rail.batches.pop_front();
  --rail.posted_batches;
}

void Rails::take_completions() {
  std::array<verbs::Wc, 64> room;
  for (const auto& domain : domains_) {
    for (size_t taken = room.size(); taken == room.size();) {
      std::span<verbs::Wc> completions = domain->poll(room);
      taken = completions.size();
      for (const verbs::Wc& each : completions) {
        Rail& rail = rails_[each.wr_id >> 32];
        // A queue pair that is gone may have left completions behind.
        if (static_cast<uint32_t>(each.wr_id) == rail.state.generation && rail.posted > 0)
          complete(rail, each.status);
      }
    }
  }
  for (Rail& rail : rails_) fill(rail);
}

bool Rails::progress() {
  std::lock_guard lock(mutex_);
  take_completions();
  return std::exchange(changed_, false);
}

void Rails::arm() {
  std::lock_guard lock(mutex_);
  for (const auto& domain : domains_) domain->arm();
}

void Rails::take_events() {
  std::lock_guard lock(mutex_);
  eventfd_t count;
  eventfd_read(event_.get(), &count);
  for (const auto& domain : domains_) domain->take_events();
}

void Rails::check_clocks() {
  std::lock_guard lock(mutex_);
  take_completions();
  if (changed_) eventfd_write(event_.get(), 1);
  for (Rail& rail : rails_) {
    if (rail.posted > 0 && now() - rail.moved_at > kStallTime) fail(rail, "its reads have stalled");
    if (rail.phase == Phase::kResting && now() >= rail.retry_at)
      renew(rail, rail.state.generation + 1, false);
  }
}

void Rails::close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  for (Rail& rail : rails_) drop_queue(rail);
  rails_.clear();
  domains_.clear();
}

}  // namespace ferry::rdma
