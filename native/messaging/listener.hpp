#pragma once

#include "base/arrival_queue.hpp"
#include "messaging/channel.hpp"
#include "net/listener.hpp"

namespace ferry {

// A listener, and the channels that have opened there and await their owner.
class ChannelListener : public std::enable_shared_from_this<ChannelListener> {
 public:
  ChannelListener(std::shared_ptr<ChannelManager> manager, ChannelParams params)
      : manager_(std::move(manager)), params_(params) {}

  void listen(const Endpoint& endpoint);
  Listener& listener() { return listener_; }
  ArrivalQueue<std::shared_ptr<Channel>>& waiting() { return waiting_; }
  // Frees the port. The channels that have opened stay open, and can still be accepted.
  void close();
  // Keeps the port only for the further connections of channels that are open.
  void refuse_channels() { refuses_ = true; }
  bool closed() const { return closed_; }

  // For a channel that has opened. Throws if there is no room for it.
  void take(std::shared_ptr<Channel> channel);

 private:
  const std::shared_ptr<ChannelManager> manager_;
  const ChannelParams params_;
  Listener listener_;
  ArrivalQueue<std::shared_ptr<Channel>> waiting_{4096, 0};
  std::atomic<bool> closed_{false};
  std::atomic<bool> refuses_{false};
};

}  // namespace ferry
