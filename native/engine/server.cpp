#include "engine/server.hpp"

#include "engine/session.hpp"

namespace ferry {

uint16_t Server::listen(const Endpoint& endpoint) {
  Descriptor socket = listen_tcp(endpoint);
  uint16_t port = port_of(socket);
  add_acceptor(std::move(socket), false);
  if (context_->settings.transports.has_local()) add_acceptor(listen_local(context_->id), true);
  return port;
}

void Server::add_acceptor(Descriptor socket, bool local) {
  acceptors_.push_back(std::make_shared<Acceptor>(
      std::move(socket), local, context_->reactors.front(),
      [this](std::unique_ptr<Stream> stream) { adopt(std::move(stream)); }));
  acceptors_.back()->open();
}

void Server::adopt(std::unique_ptr<Stream> stream) {
  auto session = std::make_shared<Session>(std::move(stream), context_, shared_from_this());
  std::shared_ptr<Session> oldest;
  {
    std::lock_guard lock(mutex_);
    if (in_handshake_.size() >= kMaxHandshakes) oldest = sessions_[in_handshake_.front()].session;
    Entry& entry = sessions_[session.get()];
    entry.session = session;
    entry.in_handshake = in_handshake_.insert(in_handshake_.end(), session.get());
  }
  if (oldest) oldest->close({Code::kUnavailable, "too many handshakes"});
  session->open();
}

template <class Wanted>
std::vector<std::shared_ptr<Session>> Server::sessions_where(Wanted wanted) {
  std::vector<std::shared_ptr<Session>> found;
  std::lock_guard lock(mutex_);
  for (const auto& [_, entry] : sessions_) {
    if (wanted(entry)) found.push_back(entry.session);
  }
  return found;
}

void Server::admit(Session& session, uint64_t link, uint64_t epoch) {
  {
    std::lock_guard lock(mutex_);
    Entry& entry = sessions_.at(&session);
    entry.link = link;
    entry.epoch = epoch;
    in_handshake_.erase(*std::exchange(entry.in_handshake, std::nullopt));
  }
  if (epoch == 0) return;
  for (const auto& earlier : sessions_where([&](const Entry& entry) {
         return !entry.in_handshake && entry.link == link && entry.epoch < epoch;
       })) {
    earlier->close({Code::kPeerLost, "the peer has reconnected"});
  }
}

void Server::forget(Session& session) {
  std::lock_guard lock(mutex_);
  auto entry = sessions_.extract(&session);
  if (entry && entry.mapped().in_handshake) in_handshake_.erase(*entry.mapped().in_handshake);
}

void Server::tidy() {
  for (const auto& acceptor : acceptors_) acceptor->resume();
  for (const auto& session : sessions_where([](const Entry&) { return true; })) session->tidy();
}

void Server::close() {
  for (const auto& acceptor : acceptors_) acceptor->close();
  for (const auto& session : sessions_where([](const Entry&) { return true; })) {
    session->close(engine_gone());
  }
}

size_t Server::session_count() {
  std::lock_guard lock(mutex_);
  return sessions_.size();
}

}  // namespace ferry
