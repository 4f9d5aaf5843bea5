#pragma once

#include <deque>

#include "net/connection.hpp"

namespace ferry {

// What the owner's connections with one client's `Peer` share. It lasts as long as any of them.
class Link {
 public:
  Link(uint64_t id, Token secret) : id(id), secret(secret) {}

  // `served` may be read once the connection has closed.
  void add(const Hello& hello, std::weak_ptr<Connection> connection,
           std::shared_ptr<const Served> served);
  // The connection is null if it has ended. Throws if the link has never had it.
  std::pair<std::shared_ptr<Connection>, std::shared_ptr<const Served>> find(
      uint64_t connection_id);

  const uint64_t id;
  const Token secret;

 private:
  struct Member {
    uint64_t id;
    std::weak_ptr<Connection> connection;
    std::shared_ptr<const Served> served;
  };

  std::mutex mutex_;
  std::deque<Member> members_;
};

}  // namespace ferry
