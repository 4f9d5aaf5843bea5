#include "storage/ring_pool.hpp"

#include "base/threads.hpp"

namespace ferry {

// For each ring. Enough to keep a disk busy, and little to wait for in a cancel.
constexpr uint64_t kMaxBytesInFlight = 8 * MiB;
// After copying this much, a thread gives the disk new work before it copies more.
constexpr uint64_t kCopyBetweenFills = 512 * KiB;

RingPool::~RingPool() {
  stopped_ = true;
  for (const auto& hand : hands_) hand->bell.post(true);
  for (const auto& hand : hands_) hand->thread.join();
}

std::optional<std::string> RingPool::why_unavailable() {
  std::lock_guard lock(mutex_);
  if (hands_.empty() && !refusal_) {
    if (Status status = add_hand(); !status.ok()) refusal_ = status.cause;
  }
  return refusal_;
}

Status RingPool::add_hand() {
  return attempt([this] {
    hands_.reserve(hands_.size() + 1);
    auto hand = std::make_unique<Hand>(depth_);
    for (FileTransfer::Share& share : hand->shares) hand->idle.push_back(&share);
    hand->thread = start_thread("ferry-disk", [this, &hand = *hand] { work(hand); });
    hands_.push_back(std::move(hand));
  });
}

void RingPool::enlist(std::shared_ptr<FileTransfer> transfer, unsigned hands) {
  std::lock_guard lock(mutex_);
  queue_.push_back(std::move(transfer));
  while (hands_.size() < hands && add_hand().ok()) {
  }
  for (size_t i = 0; i < std::min<size_t>(hands, hands_.size()); ++i) {
    if (std::exchange(hands_[i]->hungry, false)) hands_[i]->bell.post(true);
  }
}

std::shared_ptr<FileTransfer> RingPool::next_in_turn(Hand& hand) {
  std::lock_guard lock(mutex_);
  while (!queue_.empty() && queue_.front()->dealt_out()) queue_.pop_front();
  hand.hungry = queue_.empty();
  if (hand.hungry) return nullptr;
  queue_.push_back(std::move(queue_.front()));
  queue_.pop_front();
  return queue_.back();
}

void RingPool::work(Hand& hand) {
  hand.ring.add_wait_for_input(hand.bell.fd(), nullptr);
  while (!stopped_) {
    fill(hand);
    hand.ring.submit_and_wait();
    drain(hand);
  }
}

void RingPool::fill(Hand& hand) {
  while (!hand.idle.empty() && hand.bytes_in_flight < kMaxBytesInFlight) {
    std::shared_ptr<FileTransfer> transfer = next_in_turn(hand);
    if (!transfer) return;
    FileTransfer::Share& share = *hand.idle.back();
    if (!transfer->deal(share)) continue;
    hand.idle.pop_back();
    hand.bytes_in_flight += share.chunk.length();
    hand.ring.add(share.chunk, &share);
  }
}

void RingPool::drain(Hand& hand) {
  uint64_t copied = 0;
  for (Ring::Completion completion; copied < kCopyBetweenFills && hand.ring.take(completion);) {
    if (completion.tag == nullptr) {
      hand.bell.take();
      hand.ring.add_wait_for_input(hand.bell.fd(), nullptr);
      continue;
    }
    auto& share = *static_cast<FileTransfer::Share*>(completion.tag);
    hand.bytes_in_flight -= share.chunk.length();
    if (share.chunk.bounces()) copied += share.chunk.length();
    FileTransfer::complete(share, completion.result);
    hand.idle.push_back(&share);
  }
}

}  // namespace ferry
