#pragma once

#include <deque>

#include "net/connection.hpp"

namespace ferry {

// A port and the local sockets beside it. It turns each peer into a connection, and ends those
// whose handshake takes too long.
class Listener {
 public:
  // Returns the connection, which it has opened.
  using Adopt = std::function<std::shared_ptr<Connection>(std::unique_ptr<Stream>)>;

  Listener() = default;
  Listener(const Listener&) = delete;

  // If `open` throws, call `close`.
  void open(Network& network, const Endpoint& endpoint, Adopt adopt);
  const Token& id() const { return id_; }
  uint16_t port() const { return port_; }
  // Called about twice a second.
  void tidy();
  // Frees the port and ends the unfinished handshakes. Once it returns, nothing more is adopted.
  void close();

 private:
  class Acceptor;

  void adopt(std::unique_ptr<Stream> stream);
  // Ends the handshakes that began before `limit`, and the oldest ones beyond `most`.
  void end_handshakes(Instant limit, size_t most, const Status& why);

  const Token id_ = random_token();
  uint16_t port_ = 0;
  Adopt adopt_;
  std::vector<std::shared_ptr<Acceptor>> acceptors_;
  std::mutex mutex_;
  std::deque<std::pair<std::weak_ptr<Connection>, Instant>> handshakes_;  // Oldest first.
};

}  // namespace ferry
