#include "storage/batch.hpp"

namespace ferry {

void Batch::add(int64_t cookie, const std::shared_ptr<FileTransfer>& transfer) {
  {
    std::lock_guard lock(mutex_);
    running_.emplace(transfer.get(), transfer);
  }
  transfer->when_done([self = shared_from_this(), cookie, transfer] {
    std::lock_guard lock(self->mutex_);
    if (self->running_.erase(transfer.get()) == 0) return;
    self->record({cookie, transfer->outcome(), transfer->nbytes()});
  });
}

void Batch::add_failure(int64_t cookie, Status outcome) {
  std::lock_guard lock(mutex_);
  record({cookie, std::move(outcome), 0});
}

void Batch::record(Ending ending) {
  ended_.push_back(std::move(ending));
  if (ended_.size() < fewest_awaited_ && !running_.empty()) return;
  fewest_awaited_ = SIZE_MAX;
  enough_.notify_all();
}

size_t Batch::size() {
  std::lock_guard lock(mutex_);
  return running_.size() + ended_.size();
}

bool Batch::wait_until(size_t count, Instant deadline) {
  std::unique_lock lock(mutex_);
  return enough_.wait_until(lock, deadline, [&] {
    if (ended_.size() >= count || running_.empty()) return true;
    fewest_awaited_ = std::min(fewest_awaited_, count);
    return false;
  });
}

std::vector<Batch::Ending> Batch::take(size_t most) {
  std::lock_guard lock(mutex_);
  auto end = ended_.begin() + std::min(most, ended_.size());
  std::vector<Ending> taken(std::move_iterator(ended_.begin()), std::move_iterator(end));
  ended_.erase(ended_.begin(), end);
  return taken;
}

void Batch::cancel() {
  std::unique_lock lock(mutex_);
  auto cancelled = running_;
  lock.unlock();
  for (const auto& [_, each] : cancelled) each->finish({Code::kCancelled, "it was cancelled"});
  for (const auto& [_, each] : cancelled) each->wait();
  lock.lock();
  for (const auto& [key, _] : cancelled) running_.erase(key);
  ended_.clear();
  enough_.notify_all();
}

}  // namespace ferry
