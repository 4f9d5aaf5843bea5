#include "messaging/attention.hpp"

namespace ferry {
namespace {

// Covers a round trip in a data centre, or waking the peer's thread.
constexpr Duration kPatience = std::chrono::microseconds(200);
// Up to here, a message is waited for as long as a slow copy of it would take.
constexpr uint64_t kPolledBytes = 4 * MiB;
constexpr uint64_t kBytesPerMicrosecond = 4 * KiB;
constexpr Duration kBriefPoll = std::chrono::microseconds(1500);
constexpr uint32_t kMaxBackoff = 256;

}  // namespace

Attention::Attention(Channel& channel, Post* post) : channel_(channel), post_(post) {
  ++channel_.attendants_;
}

Attention::~Attention() {
  if (--channel_.attendants_ > 0) return;
  if (!channel_.has_tasks_ && !channel_.busy_ && !(channel_.parked_ && channel_.awaited())) return;
  channel_.parked_ = false;
  if (channel_.has_tasks_ || !channel_.try_rest()) channel_.wake();
}

void Attention::start() {
  post_->start();
  if (!post_->done() || channel_.has_tasks_) turn();
}

bool Attention::turn() { return channel_.try_poll() == Pulse::kWorked; }

void Attention::poll(std::span<Attention> all, Instant deadline) {
  Duration patience = kPatience;
  for (Attention& each : all) {
    each.post_->stop_helping();
    uint64_t nbytes = each.post_->terms().layout.nbytes();
    if (nbytes <= kPolledBytes)
      patience += std::chrono::microseconds(nbytes / kBytesPerMicrosecond);
    if (!each.channel_.parked_.exchange(true) && !each.channel_.try_rest()) each.channel_.wake();
  }
  auto done = [](const Attention& each) { return each.post_->done(); };
  for (Instant until = now() + patience; !std::ranges::all_of(all, done);) {
    bool worked = false;
    for (Attention& each : all) worked |= !done(each) && each.turn();
    Instant time = now();
    if (worked) until = time + patience;
    if (time >= std::min(until, deadline)) return;
    if (!worked && !std::ranges::all_of(all, done)) relax();
  }
}

bool Attention::worth_a_brief_poll() {
  if (post_->terms().layout.nbytes() > kPolledBytes) return false;
  uint32_t skips = channel_.polls_to_skip_.load(std::memory_order_relaxed);
  if (skips > 0) channel_.polls_to_skip_.store(skips - 1, std::memory_order_relaxed);
  return skips == 0;
}

void Attention::poll_briefly() {
  poll({this, 1}, now() + kBriefPoll);
  uint32_t backoff = post_->done() ? 0 : std::min(2 * channel_.backoff_ + 1, kMaxBackoff);
  channel_.backoff_ = backoff;
  // One miss is no pattern.
  channel_.polls_to_skip_ = backoff / 2;
}

}  // namespace ferry
