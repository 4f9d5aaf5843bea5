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

std::vector<std::shared_ptr<Session>> Server::all_sessions() {
  std::vector<std::shared_ptr<Session>> all;
  std::lock_guard lock(mutex_);
  for (const auto& [_, entry] : sessions_) all.push_back(entry.session);
  return all;
}

void Server::admit(Session& session, uint64_t link, uint64_t epoch) {
  std::vector<std::shared_ptr<Session>> earlier;
  {
    std::lock_guard lock(mutex_);
    Entry& entry = sessions_.at(&session);
    entry.link = link;
    entry.epoch = epoch;
    in_handshake_.erase(*std::exchange(entry.in_handshake, std::nullopt));
    by_link_.emplace(link, &session);
    for (auto each = by_link_.lower_bound({link, nullptr});
         epoch > 0 && each != by_link_.end() && each->first == link; ++each) {
      const Entry& other = sessions_.at(each->second);
      if (other.epoch < epoch) earlier.push_back(other.session);
    }
  }
  for (const auto& each : earlier) each->close({Code::kPeerLost, "the peer has reconnected"});
}

void Server::forget(Session& session) {
  std::lock_guard lock(mutex_);
  auto entry = sessions_.extract(&session);
  if (!entry) return;
  if (entry.mapped().in_handshake) in_handshake_.erase(*entry.mapped().in_handshake);
  by_link_.erase({entry.mapped().link, &session});
}

void Server::tidy() {
  for (const auto& acceptor : acceptors_) acceptor->resume();
  for (const auto& session : all_sessions()) session->tidy();
}

void Server::close() {
  for (const auto& acceptor : acceptors_) acceptor->close();
  for (const auto& session : all_sessions()) {
    session->close(engine_gone());
  }
}

size_t Server::session_count() {
  std::lock_guard lock(mutex_);
  return sessions_.size();
}

}  // namespace ferry
