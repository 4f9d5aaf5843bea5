#include "rma/server.hpp"

#include "rma/session.hpp"

namespace ferry {

void Server::listen(const Endpoint& endpoint) {
  listener_.open(*context_, endpoint, [this](std::unique_ptr<Stream> stream) {
    auto session = std::make_shared<Session>(std::move(stream), shared_from_this());
    {
      std::lock_guard lock(mutex_);
      sessions_[session.get()].session = session;
    }
    session->open();
    return session;
  });
}

std::vector<std::shared_ptr<Session>> Server::sessions() {
  std::vector<std::shared_ptr<Session>> all;
  std::lock_guard lock(mutex_);
  for (const auto& [_, entry] : sessions_) all.push_back(entry.session);
  return all;
}

void Server::count_local_reads() {
  for (const auto& session : sessions()) session->count_local_reads();
}

void Server::admit(Session& session, const Hello& hello) {
  std::vector<std::shared_ptr<Session>> earlier;
  {
    std::lock_guard lock(mutex_);
    Entry& entry = sessions_.at(&session);
    entry.link = hello.link;
    entry.epoch = hello.epoch;
    by_link_.emplace(hello.link, &session);
    for (auto each = by_link_.lower_bound({hello.link, nullptr});
         each != by_link_.end() && each->first == hello.link; ++each) {
      const Entry& other = sessions_.at(each->second);
      if (other.epoch < hello.epoch) earlier.push_back(other.session);
    }
  }
  for (const auto& each : earlier) each->close({Code::kPeerLost, "the peer has reconnected"});
}

void Server::forget(Session& session) {
  std::lock_guard lock(mutex_);
  if (auto entry = sessions_.extract(&session)) by_link_.erase({entry.mapped().link, &session});
}

void Server::tick(bool tidies) {
  if (!tidies) return;
  listener_.tidy();
  for (const auto& session : sessions()) session->tidy();
}

void Server::close() {
  listener_.close();
  for (const auto& session : sessions()) session->close(engine_gone());
  regions_.close_all();
  notifications_.close();
}

}  // namespace ferry
