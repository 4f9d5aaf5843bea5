#pragma once

#include <sys/types.h>

#include <string>

#include "base/descriptor.hpp"
#include "base/secrets.hpp"
#include "base/status.hpp"

namespace ferry {

// All sockets made here are non-blocking.

struct Endpoint {
  std::string ip;  // Numeric: looking up a name can block.
  uint16_t port = 0;
};

Descriptor listen_tcp(const Endpoint& endpoint);
uint16_t port_of(const Descriptor& socket);
// Returns while still connecting. The first send or receive tells how that went.
Descriptor connect_tcp(const Endpoint& endpoint);

// Local peers meet on an abstract socket, which is no file and vanishes with its process.
Descriptor listen_local(const Token& owner);
// Empty if the owner is not in this network namespace.
Descriptor connect_local(const Token& owner);

// Empty, with errno set, if there is no connection to take.
Descriptor accept_from(const Descriptor& listener);

bool peer_is_on_loopback(int socket);

struct LocalPeer {
  pid_t pid = 0;  // 0 if it is in a pid namespace that ours cannot see.
  bool same_user = false;
};

LocalPeer local_peer_of(int socket);

Error peer_out_of_descriptors();
// What a failed call on a connection means to its user.
Error connection_error(int number);

}  // namespace ferry
