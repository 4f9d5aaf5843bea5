#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "messaging/message.hpp"

namespace ferry {

// Pairs messages with receives of the same key, each in its order of arrival. Any thread may
// call it, and it finishes no operation under its lock.
class TagMatcher {
 public:
  // Matches or queues a new message, or a message that a receive has given back.
  void deliver(std::shared_ptr<Message> message);
  void post(const std::shared_ptr<Receive>& receive);
  // Lets `close` end a receive that may take a message and then wait for its stream.
  void note_unready(const std::shared_ptr<Receive>& receive);
  void forget(Receive& receive);
  void withdraw(Message& message);
  // Whether the message is queued here, and so not taken by a receive.
  bool holds(const Message& message);
  // False unless `old` is queued here.
  bool replace(const Message& old, std::shared_ptr<Message> with);
  // Returns the next message with this key, and leaves it queued.
  std::shared_ptr<Message> peek(MatchKey key);

  // Ends each waiting receive for which `verdict` is a failure.
  void fail_waiting(const std::function<Status(const Receive&)>& verdict);
  bool awaited() const { return awaited_; }
  // Drops the messages, and refuses all from now on.
  void close(const Status& why);

 private:
  using Place = std::pair<MatchKey, uint64_t>;
  template <class T>
  using Queues = std::map<Place, std::shared_ptr<T>>;

  template <class T>
  static typename Queues<T>::iterator first(Queues<T>& queues, MatchKey key);
  Queues<Message>::iterator find(const Message& message);
  std::shared_ptr<Receive> remove(Queues<Receive>::iterator waiting);

  std::mutex mutex_;
  Queues<Message> arrived_;
  Queues<Receive> waiting_;
  std::vector<std::weak_ptr<Operation>> stream_waits_;
  std::atomic<bool> awaited_{false};
  uint64_t last_order_ = 0;
  Status why_closed_;
};

}  // namespace ferry
