#include "messaging/listener.hpp"

#include "messaging/switchboard.hpp"

namespace ferry {

constexpr size_t kMaxWaiting = 4096;

void ChannelListener::listen(const Endpoint& endpoint) {
  Context& context = switchboard_->context();
  auto add = [&](Descriptor socket, bool local) {
    acceptors_.push_back(std::make_shared<Acceptor>(
        std::move(socket), local, context.reactors.front(),
        [this](std::unique_ptr<Stream> stream) { adopt(std::move(stream)); }));
  };
  Descriptor socket = listen_tcp(endpoint);
  port_ = port_of(socket);
  add(std::move(socket), false);
  if (context.settings.transports.has_local()) add(listen_local(id_), true);
  for (const auto& acceptor : acceptors_) acceptor->open();
}

void ChannelListener::adopt(std::unique_ptr<Stream> stream) {
  auto channel = std::make_shared<Channel>(std::move(stream), switchboard_, terms_);
  channel->answer(shared_from_this());
  std::shared_ptr<Channel> oldest;
  {
    std::lock_guard lock(mutex_);
    std::erase_if(opening_, [](const auto& each) { return each.expired(); });
    if (opening_.size() >= kMaxHandshakes) {
      oldest = opening_.front().lock();
      opening_.pop_front();
    }
    opening_.push_back(channel);
  }
  if (oldest) oldest->close({Code::kUnavailable, "too many handshakes"});
  switchboard_->open(channel);
}

void ChannelListener::take(std::shared_ptr<Channel> channel) {
  std::unique_lock lock(mutex_);
  if (closed_) throw Error(Code::kUnavailable, "the listener has been closed");
  if (waiting_.size() >= kMaxWaiting) {
    throw Error(Code::kUnavailable, "the listener has too many channels that it has not accepted");
  }
  std::erase_if(opening_, [&](const auto& each) {
    return !each.owner_before(channel) && !channel.owner_before(each);
  });
  if (terms_.unattended) return;
  waiting_.push_back(std::move(channel));
  wake_all(lock);
}

std::shared_ptr<Channel> ChannelListener::accept() {
  std::lock_guard lock(mutex_);
  if (waiting_.empty()) return nullptr;
  std::shared_ptr<Channel> first = std::move(waiting_.front());
  waiting_.pop_front();
  return first;
}

size_t ChannelListener::waiting() {
  std::lock_guard lock(mutex_);
  return waiting_.size();
}

std::shared_ptr<Operation> ChannelListener::arrival() {
  auto arrival = std::make_shared<Operation>();
  std::unique_lock lock(mutex_);
  std::erase_if(arrivals_, [](const auto& each) { return each.expired(); });
  arrivals_.push_back(arrival);
  if (closed_ || !waiting_.empty()) wake_all(lock);
  return arrival;
}

void ChannelListener::wake_all(std::unique_lock<std::mutex>& lock) {
  auto arrivals = std::exchange(arrivals_, {});
  lock.unlock();
  for (const auto& each : arrivals) {
    if (auto arrival = each.lock()) arrival->finish({});
  }
}

void ChannelListener::close() {
  for (const auto& acceptor : acceptors_) acceptor->close();
  std::unique_lock lock(mutex_);
  closed_ = true;
  auto opening = std::exchange(opening_, {});
  wake_all(lock);
  for (const auto& each : opening) {
    if (auto channel = each.lock()) channel->hang_up();
  }
}

void ChannelListener::tidy() {
  for (const auto& acceptor : acceptors_) acceptor->resume();
}

}  // namespace ferry
