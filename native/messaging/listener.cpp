#include "messaging/listener.hpp"

#include "messaging/channel_manager.hpp"

namespace ferry {

void ChannelListener::listen(const Endpoint& endpoint) {
  listener_.open(manager_->context(), endpoint, [this](std::unique_ptr<Stream> stream) {
    auto channel = std::make_shared<Channel>(std::move(stream), manager_, params_);
    channel->answer(shared_from_this());
    manager_->open(channel);
    return channel;
  });
}

void ChannelListener::take(std::shared_ptr<Channel> channel) {
  if (!refuses_ && (params_.auto_accept || waiting_.put(std::move(channel)))) return;
  // Closing may overtake a handshake, whose client then fares like one that comes a moment later.
  if (refuses_) throw Error(Code::kPeerLost, "the listener has been closed");
  throw Error(Code::kUnavailable, "the listener has too many channels that it has not accepted");
}

void ChannelListener::close() {
  closed_ = refuses_ = true;
  listener_.close();
  waiting_.close();
}

}  // namespace ferry
