#pragma once

#include <sys/socket.h>

#include <string>

#include "base/secrets.hpp"
#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "wire/frames.hpp"

namespace ferry {

// All sockets made here are non-blocking.

struct Endpoint {
  std::string ip;  // Numeric: looking up a name can block.
  uint16_t port = 0;
};

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

SocketAddress address_of(const Endpoint& endpoint);
UniqueFd socket_for(const SocketAddress& address);
void listen_on(const UniqueFd& socket, SocketAddress address);
uint16_t port_of(const UniqueFd& socket);
// Empty, with errno set, if there is no connection to take.
UniqueFd accept_from(const UniqueFd& listener);

// The client's socket may still be connecting to `server`.
HostEnds ends_seen_by_client(int socket, const Endpoint& server);
HostEnds ends_seen_by_server(int socket);
bool peer_is_on_loopback(int socket);
// The peer's IP address, or "local" or "unknown".
std::string peer_host_of(int socket);

struct LocalPeer {
  pid_t pid = 0;  // 0 if it is in a pid namespace that ours cannot see.
  bool same_user = false;
};

Error peer_out_of_descriptors();
// What a failed call on a connection means to its user.
Error connection_error(int number);

}  // namespace ferry
