#pragma once

#include "engine/engine.hpp"
#include "messaging/channel.hpp"

namespace ferry {

// Keeps an engine's listeners and channels until they have ended, and checks their timeouts.
class ChannelManager final : public Service, public std::enable_shared_from_this<ChannelManager> {
 public:
  explicit ChannelManager(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  Context& context() const { return *context_; }
  const std::shared_ptr<TagMatcher>& pool() const { return pool_; }

  std::shared_ptr<ChannelListener> listen(const Endpoint& endpoint, ChannelParams params);
  // Null if the target is local and its listener is not here.
  std::shared_ptr<Channel> connect(Target target, Duration timeout, ChannelParams params);
  // Wakes the parked channels, for a receive that any pooled channel may serve.
  void unpark_all();
  // Closes the listeners and starts closing the channels, which end asynchronously.
  std::vector<std::shared_ptr<Channel>> begin_close_all();

  void tick(bool tidies) override;
  void close() override;

  // Called by listeners and channels.
  void open(const std::shared_ptr<Channel>& channel);
  void forget(Channel& channel);
  std::shared_ptr<Stripes> stripes_for(const Hello& hello);

 private:
  std::vector<std::shared_ptr<Channel>> channels();
  std::vector<std::shared_ptr<ChannelListener>> open_listeners();
  void require_open() const;

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<TagMatcher> pool_ = std::make_shared<TagMatcher>();

  std::mutex mutex_;
  bool closed_ = false;
  std::unordered_map<Channel*, std::shared_ptr<Channel>> channels_;
  std::vector<std::shared_ptr<ChannelListener>> listeners_;
};

}  // namespace ferry
