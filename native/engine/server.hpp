#pragma once

#include <list>
#include <set>

#include "engine/context.hpp"
#include "transport/acceptor.hpp"
#include "transport/sockets.hpp"

namespace ferry {

class Session;

// An engine's listening sockets and the sessions that came through them.
class Server : public std::enable_shared_from_this<Server> {
 public:
  explicit Server(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  // Returns the port.
  uint16_t listen(const Endpoint& endpoint);
  void tidy();
  void close();
  size_t session_count();

  // Ends the sessions of the link's earlier epochs, so that their writes cannot land later.
  void admit(Session& session, uint64_t link, uint64_t epoch);
  void forget(Session& session);

 private:
  struct Entry {
    std::shared_ptr<Session> session;
    uint64_t link = 0;
    uint64_t epoch = 0;
    std::optional<std::list<Session*>::iterator> in_handshake;
  };

  void add_acceptor(Descriptor socket, bool local);
  void adopt(std::unique_ptr<Stream> stream);
  std::vector<std::shared_ptr<Session>> all_sessions();

  const std::shared_ptr<Context> context_;
  std::vector<std::shared_ptr<Acceptor>> acceptors_;
  std::mutex mutex_;
  std::unordered_map<Session*, Entry> sessions_;
  std::list<Session*> in_handshake_;  // Oldest first.
  std::set<std::pair<uint64_t, Session*>> by_link_;
};

}  // namespace ferry
