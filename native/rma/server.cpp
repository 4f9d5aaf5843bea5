#include "rma/server.hpp"

#include "rma/server_connection.hpp"

namespace ferry {

void Server::listen(const Endpoint& endpoint) {
  listener_.open(*context_, endpoint, [this](std::unique_ptr<Stream> stream) {
    auto connection = std::make_shared<ServerConnection>(std::move(stream), shared_from_this());
    {
      std::lock_guard lock(mutex_);
      connections_[connection.get()].connection = connection;
    }
    connection->open();
    return connection;
  });
}

std::vector<std::shared_ptr<ServerConnection>> Server::connections() {
  std::vector<std::shared_ptr<ServerConnection>> all;
  std::lock_guard lock(mutex_);
  for (const auto& [_, entry] : connections_) all.push_back(entry.connection);
  return all;
}

void Server::advertise(std::string addresses) {
  std::lock_guard lock(mutex_);
  addresses_ = std::move(addresses);
}

std::string Server::addresses() {
  std::lock_guard lock(mutex_);
  return addresses_;
}

void Server::count_local_reads() {
  for (const auto& connection : connections()) connection->count_local_reads();
}

void Server::admit(ServerConnection& connection, const Hello& hello) {
  std::vector<std::shared_ptr<ServerConnection>> earlier;
  {
    std::lock_guard lock(mutex_);
    Entry& entry = connections_.at(&connection);
    entry.link = hello.link;
    entry.epoch = hello.epoch;
    by_link_.emplace(hello.link, &connection);
    for (auto each = by_link_.lower_bound({hello.link, nullptr});
         each != by_link_.end() && each->first == hello.link; ++each) {
      const Entry& other = connections_.at(each->second);
      if (other.epoch < hello.epoch) earlier.push_back(other.connection);
    }
  }
  for (const auto& each : earlier) each->close({Code::kPeerLost, "the peer has reconnected"});
}

void Server::note_late_copy(std::shared_ptr<Operation> copy) {
  std::lock_guard lock(mutex_);
  late_copies_.push_back(std::move(copy));
}

std::vector<std::shared_ptr<Operation>> Server::late_copies() {
  std::lock_guard lock(mutex_);
  std::erase_if(late_copies_, [](const auto& copy) { return copy->done(); });
  return late_copies_;
}

void Server::forget(ServerConnection& connection) {
  std::lock_guard lock(mutex_);
  if (auto entry = connections_.extract(&connection))
    by_link_.erase({entry.mapped().link, &connection});
}

void Server::add_link(const std::shared_ptr<Link>& link) {
  std::lock_guard lock(mutex_);
  links_[link->id] = link;
}

std::shared_ptr<Link> Server::find_link(uint64_t id) {
  std::lock_guard lock(mutex_);
  auto found = links_.find(id);
  std::shared_ptr<Link> link = found == links_.end() ? nullptr : found->second.lock();
  if (!link) throw Error(Code::kStale, "the link of a further connection has ended");
  return link;
}

void Server::tick(bool tidies) {
  if (!tidies) return;
  listener_.tidy();
  for (const auto& connection : connections()) connection->tidy();
  std::lock_guard lock(mutex_);
  std::erase_if(links_, [](const auto& entry) { return entry.second.expired(); });
}

void Server::close() {
  listener_.close();
  for (const auto& connection : connections()) connection->close(engine_gone());
  regions_.close_all();
  notifications_.close();
}

}  // namespace ferry
