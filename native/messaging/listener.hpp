#pragma once

#include <deque>

#include "messaging/channel.hpp"
#include "transport/acceptor.hpp"

namespace ferry {

// A port, a local socket beside it, and the channels that have opened there and await their owner.
class ChannelListener : public std::enable_shared_from_this<ChannelListener> {
 public:
  ChannelListener(std::shared_ptr<Switchboard> switchboard, ChannelTerms terms)
      : switchboard_(std::move(switchboard)), terms_(terms) {}

  void listen(const Endpoint& endpoint);
  const Token& id() const { return id_; }
  uint16_t port() const { return port_; }

  // Null if none is waiting.
  std::shared_ptr<Channel> accept();
  size_t waiting();
  // Ends when one may be waiting, or the listener is closed.
  std::shared_ptr<Operation> arrival();
  // Frees the port. The channels that have opened stay open, and can still be accepted.
  void close();
  bool closed() const { return closed_; }
  void tidy();

  // For a channel that has opened. Throws if there is no room for it.
  void take(std::shared_ptr<Channel> channel);

 private:
  void adopt(std::unique_ptr<Stream> stream);
  void wake_all(std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Switchboard> switchboard_;
  const ChannelTerms terms_;
  const Token id_ = random_token();
  uint16_t port_ = 0;
  std::vector<std::shared_ptr<Acceptor>> acceptors_;

  std::mutex mutex_;
  std::atomic<bool> closed_{false};
  std::deque<std::weak_ptr<Channel>> opening_;  // Oldest first.
  std::deque<std::shared_ptr<Channel>> waiting_;
  std::vector<std::weak_ptr<Operation>> arrivals_;
};

}  // namespace ferry
