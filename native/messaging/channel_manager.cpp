#include "messaging/channel_manager.hpp"

#include "messaging/listener.hpp"

namespace ferry {

void ChannelManager::require_open() const {
  if (closed_) throw Error(Code::kClosed, "the engine is closed");
}

std::shared_ptr<ChannelListener> ChannelManager::listen(const Endpoint& endpoint,
                                                        ChannelParams params) {
  auto listener = std::make_shared<ChannelListener>(shared_from_this(), params);
  try {
    listener->listen(endpoint);
    std::lock_guard lock(mutex_);
    require_open();
    listeners_.push_back(listener);
  } catch (...) {
    listener->close();
    throw;
  }
  return listener;
}

std::shared_ptr<Channel> ChannelManager::connect(Target target, Duration timeout,
                                                 ChannelParams params) {
  std::unique_ptr<Stream> stream = target.connect();
  if (!stream) return nullptr;
  auto channel = std::make_shared<Channel>(std::move(stream), shared_from_this(), params);
  channel->connect(std::move(target), timeout);
  open(channel);
  return channel;
}

void ChannelManager::open(const std::shared_ptr<Channel>& channel) {
  {
    std::lock_guard lock(mutex_);
    require_open();
    channels_.emplace(channel.get(), channel);
  }
  channel->open();
  // The listener may have closed the channel before it was listed here.
  if (channel->ended()->closed()) forget(*channel);
}

void ChannelManager::forget(Channel& channel) {
  decltype(channels_)::node_type dropped;
  std::lock_guard lock(mutex_);
  dropped = channels_.extract(&channel);
}

std::vector<std::shared_ptr<Channel>> ChannelManager::channels() {
  std::vector<std::shared_ptr<Channel>> all;
  std::lock_guard lock(mutex_);
  all.reserve(channels_.size());
  for (const auto& [_, channel] : channels_) all.push_back(channel);
  return all;
}

std::vector<std::shared_ptr<ChannelListener>> ChannelManager::open_listeners() {
  std::lock_guard lock(mutex_);
  std::erase_if(listeners_, [](const auto& listener) { return listener->closed(); });
  return listeners_;
}

std::shared_ptr<Stripes> ChannelManager::stripes_for(const Hello& hello) {
  for (const auto& channel : channels()) {
    if (channel->owns_stripe(hello)) return channel->stripes();
  }
  throw Error(Code::kClosed, "the channel of a further connection has ended");
}

void ChannelManager::unpark_all() {
  for (const auto& channel : channels()) channel->unpark();
}

void ChannelManager::tick(bool tidies) {
  for (const auto& channel : channels()) {
    channel->tick(tidies);
    if (!tidies) continue;
    channel->tidy();
    if (channel->opened()->done() && channel->stripes()) channel->stripes()->tidy();
  }
  if (!tidies) return;
  for (const auto& listener : open_listeners()) listener->listener().tidy();
}

std::vector<std::shared_ptr<Channel>> ChannelManager::begin_close_all() {
  {
    std::lock_guard lock(mutex_);
    closed_ = true;
  }
  for (const auto& listener : open_listeners()) listener->close();
  open_listeners();
  pool_->close({Code::kCancelled, "the engine was closed"});
  std::vector<std::shared_ptr<Channel>> all = channels();
  for (const auto& channel : all) channel->begin_close();
  return all;
}

void ChannelManager::close() {
  for (const auto& channel : begin_close_all()) {
    channel->close({Code::kCancelled, "the engine was closed"});
  }
}

}  // namespace ferry
