#include "storage/ring_pool.hpp"

#include "base/threads.hpp"

namespace ferry {

// The limit for each ring: enough to keep a disk busy, and little to wait for in a cancel.
constexpr uint64_t kMaxBytesInFlight = 8 * MiB;
// After copying this much, a thread gives the disk new work before it copies more.
constexpr uint64_t kCopyBetweenFills = 512 * KiB;

RingPool::~RingPool() {
  stopped_ = true;
  for (const auto& worker : threads_wanted_) worker->wakeup.post(true);
  for (const auto& worker : threads_wanted_) worker->thread.join();
}

std::optional<std::string> RingPool::why_unavailable() {
  std::lock_guard lock(mutex_);
  if (threads_wanted_.empty() && !refusal_) {
    if (Status status = add_thread(); !status.ok()) refusal_ = status.cause;
  }
  return refusal_;
}

Status RingPool::add_thread() {
  return attempt([this] {
    threads_wanted_.reserve(threads_wanted_.size() + 1);
    auto worker = std::make_unique<WorkerThread>(depth_);
    for (FileTransfer::Share& share : worker->shares) worker->idle.push_back(&share);
    worker->thread = start_thread("ferry-disk", [this, &worker = *worker] { work(worker); });
    threads_wanted_.push_back(std::move(worker));
  });
}

void RingPool::submit(std::shared_ptr<FileTransfer> transfer, unsigned threads_wanted) {
  std::lock_guard lock(mutex_);
  queue_.push_back(std::move(transfer));
  while (threads_wanted_.size() < threads_wanted && add_thread().ok()) {
  }
  for (size_t i = 0; i < std::min<size_t>(threads_wanted, threads_wanted_.size()); ++i) {
    if (std::exchange(threads_wanted_[i]->hungry, false)) threads_wanted_[i]->wakeup.post(true);
  }
}

std::shared_ptr<FileTransfer> RingPool::next_in_turn(WorkerThread& worker) {
  std::lock_guard lock(mutex_);
  while (!queue_.empty() && queue_.front()->exhausted()) queue_.pop_front();
  worker.hungry = queue_.empty();
  if (worker.hungry) return nullptr;
  queue_.push_back(std::move(queue_.front()));
  queue_.pop_front();
  return queue_.back();
}

void RingPool::work(WorkerThread& worker) {
  worker.ring.add_wait_for_input(worker.wakeup.fd(), nullptr);
  while (!stopped_) {
    fill(worker);
    worker.ring.submit_and_wait();
    drain(worker);
  }
}

void RingPool::fill(WorkerThread& worker) {
  while (!worker.idle.empty() && worker.bytes_in_flight < kMaxBytesInFlight) {
    std::shared_ptr<FileTransfer> transfer = next_in_turn(worker);
    if (!transfer) return;
    FileTransfer::Share& share = *worker.idle.back();
    if (!transfer->next_chunk(share)) continue;
    worker.idle.pop_back();
    worker.bytes_in_flight += share.chunk.length();
    worker.ring.add(share.chunk, &share);
  }
}

void RingPool::drain(WorkerThread& worker) {
  uint64_t copied = 0;
  for (Ring::Completion completion; copied < kCopyBetweenFills && worker.ring.take(completion);) {
    if (completion.tag == nullptr) {
      worker.wakeup.take();
      worker.ring.add_wait_for_input(worker.wakeup.fd(), nullptr);
      continue;
    }
    auto& share = *static_cast<FileTransfer::Share*>(completion.tag);
    worker.bytes_in_flight -= share.chunk.length();
    if (share.chunk.bounces()) copied += share.chunk.length();
    FileTransfer::complete(share, completion.result);
    worker.idle.push_back(&share);
  }
}

}  // namespace ferry
