#include "messaging/tag_matcher.hpp"

#include "messaging/channel.hpp"

namespace ferry {

using Failures = std::vector<std::pair<std::shared_ptr<Receive>, Status>>;

template <class T>
typename TagMatcher::Queues<T>::iterator TagMatcher::first(Queues<T>& queues, MatchKey key) {
  auto found = queues.lower_bound({key, 0});
  return found != queues.end() && found->first.first == key ? found : queues.end();
}

std::shared_ptr<Receive> TagMatcher::remove(Queues<Receive>::iterator waiting) {
  std::shared_ptr<Receive> receive = std::move(waiting_.extract(waiting).mapped());
  awaited_ = !waiting_.empty();
  return receive;
}

void TagMatcher::deliver(std::shared_ptr<Message> message) {
  Failures refused;
  while (true) {
    std::unique_lock lock(mutex_);
    if (message->gone || !why_closed_.ok()) break;
    if (message->order == 0) message->order = ++last_order_;
    auto waiting = first(waiting_, message->key);
    if (waiting == waiting_.end()) {
      arrived_.emplace(Place{message->key, message->order}, message);
      break;
    }
    std::shared_ptr<Receive> receive = remove(waiting);
    lock.unlock();
    if (Status objection = receive->objection(*message); !objection.ok()) {
      refused.emplace_back(std::move(receive), std::move(objection));
    } else if (receive->take(message)) {
      break;
    }
  }
  // Refused receives finish last, so that a caller that tries again finds the message.
  for (auto& [receive, why] : refused) receive->finish(std::move(why));
}

void TagMatcher::post(const std::shared_ptr<Receive>& receive) {
  MatchKey key = receive->params().key;
  std::unique_lock lock(mutex_);
  if (receive->closed()) return;
  auto arrived = first(arrived_, key);
  Status failure = why_closed_;
  if (arrived != arrived_.end()) {
    failure = receive->objection(*arrived->second);
  } else if (failure.ok() && receive->channel()) {
    // Checked under the lock, since a stopping channel fails only receives already waiting.
    failure = receive->channel()->why_stopped();
  }

  if (!failure.ok()) {
    lock.unlock();
    receive->finish(std::move(failure));
  } else if (arrived == arrived_.end()) {
    if (receive->order_ == 0) receive->order_ = ++last_order_;
    waiting_.emplace(Place{key, receive->order_}, receive);
    awaited_ = true;
  } else {
    std::shared_ptr<Message> message = std::move(arrived_.extract(arrived).mapped());
    lock.unlock();
    if (!receive->take(message)) deliver(std::move(message));
  }
}

void TagMatcher::note_unready(const std::shared_ptr<Receive>& receive) {
  std::lock_guard lock(mutex_);
  if (stream_waits_.size() == stream_waits_.capacity())
    std::erase_if(stream_waits_, [](const auto& wait) { return wait.expired(); });
  stream_waits_.push_back(receive->params().ready);
}

void TagMatcher::forget(Receive& receive) {
  std::shared_ptr<Receive> dropped;
  std::lock_guard lock(mutex_);
  auto found = waiting_.find({receive.params().key, receive.order_});
  if (found != waiting_.end()) dropped = remove(found);
}

TagMatcher::Queues<Message>::iterator TagMatcher::find(const Message& message) {
  auto found = arrived_.find({message.key, message.order});
  // Compare pointers, since a copy that holds the message's bytes has the same place.
  return found != arrived_.end() && found->second.get() == &message ? found : arrived_.end();
}

void TagMatcher::withdraw(Message& message) {
  std::lock_guard lock(mutex_);
  message.gone = true;
  if (auto found = find(message); found != arrived_.end()) arrived_.erase(found);
}

bool TagMatcher::holds(const Message& message) {
  std::lock_guard lock(mutex_);
  return find(message) != arrived_.end();
}

bool TagMatcher::replace(const Message& old, std::shared_ptr<Message> with) {
  std::lock_guard lock(mutex_);
  auto found = find(old);
  if (found != arrived_.end()) found->second.swap(with);
  return found != arrived_.end();
}

std::shared_ptr<Message> TagMatcher::peek(MatchKey key) {
  std::lock_guard lock(mutex_);
  auto found = first(arrived_, key);
  return found == arrived_.end() ? nullptr : found->second;
}

void TagMatcher::fail_waiting(const std::function<Status(const Receive&)>& verdict) {
  Failures failures;
  std::unique_lock lock(mutex_);
  for (auto waiting = waiting_.begin(); waiting != waiting_.end();) {
    auto current = waiting++;
    if (Status why = verdict(*current->second); !why.ok()) {
      failures.emplace_back(remove(current), std::move(why));
    }
  }
  lock.unlock();
  for (auto& [receive, why] : failures) receive->finish(std::move(why));
}

void TagMatcher::close(const Status& why) {
  Queues<Message> dropped;
  std::vector<std::weak_ptr<Operation>> stream_waits;
  {
    std::lock_guard lock(mutex_);
    why_closed_ = why;
    dropped.swap(arrived_);
    stream_waits.swap(stream_waits_);
  }
  for (const auto& weak : stream_waits) {
    if (auto wait = weak.lock()) wait->finish(why);
  }
  fail_waiting([&](const Receive&) { return why; });
}

}  // namespace ferry
