#include "transport/sockets.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "transport/pacing.hpp"

namespace ferry {
namespace {

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

Address tcp_address(const Endpoint& endpoint) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(endpoint.ip.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found) !=
      0) {
    throw Error(Code::kInvalid, "'" + endpoint.ip + "' is not an IP address");
  }
  Address address;
  address.length = found->ai_addrlen;
  std::memcpy(&address.storage, found->ai_addr, address.length);
  freeaddrinfo(found);
  return address;
}

Address local_address(const Token& owner) {
  // Any local user can list these names, so they do not give the id away.
  Digest digest = hmac({reinterpret_cast<const char*>(owner.data()), owner.size()}, "socket");
  Address address;
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  char* end = stpcpy(local->sun_path + 1, "tensorferry-");
  for (size_t i = 0; i < owner.size(); ++i) end += std::snprintf(end, 3, "%02x", digest[i]);
  address.length = end - reinterpret_cast<char*>(local);
  return address;
}

Descriptor socket_for(const Address& address) {
  auto made = Descriptor::open([&] {
    return socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  if (!made) throw_errno("socket");
  if (address.storage.ss_family != AF_UNIX) start_without_pacing(made.get());
  return made;
}

Descriptor listen_on(Address address) {
  Descriptor socket = socket_for(address);
  int yes = 1, no = 0;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (address.storage.ss_family == AF_INET6) {
    setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
  }
  if (bind(socket.get(), address.get(), address.length) != 0) throw_errno("bind");
  if (listen(socket.get(), SOMAXCONN) != 0) throw_errno("listen");
  return socket;
}

}  // namespace

Descriptor listen_tcp(const Endpoint& endpoint) { return listen_on(tcp_address(endpoint)); }

Descriptor listen_local(const Token& owner) { return listen_on(local_address(owner)); }

uint16_t port_of(const Descriptor& socket) {
  Address address;
  if (getsockname(socket.get(), address.get(), &address.length) != 0) throw_errno("getsockname");
  // The port is at the same place in both families.
  return ntohs(reinterpret_cast<sockaddr_in*>(&address.storage)->sin_port);
}

Descriptor connect_tcp(const Endpoint& endpoint) {
  Address address = tcp_address(endpoint);
  Descriptor socket = socket_for(address);
  // Without it, our ephemeral port would bar a later listener on that port through TIME_WAIT.
  int yes = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  if (connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS) {
    throw connection_error(errno);
  }
  return socket;
}

Descriptor connect_local(const Token& owner) {
  Address address = local_address(owner);
  Descriptor socket = socket_for(address);
  if (connect(socket.get(), address.get(), address.length) == 0) return socket;
  if (errno == ECONNREFUSED) return {};
  throw_errno("connect to the owner's local socket");
}

Descriptor accept_from(const Descriptor& listener) {
  return Descriptor::open(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

bool peer_is_on_loopback(int socket) {
  Address address;
  if (getpeername(socket, address.get(), &address.length) != 0) return false;
  if (address.storage.ss_family == AF_INET) {
    return ntohl(reinterpret_cast<sockaddr_in*>(&address.storage)->sin_addr.s_addr) >> 24 == 127;
  }
  const in6_addr& ip = reinterpret_cast<sockaddr_in6*>(&address.storage)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ip) || (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == 127);
}

LocalPeer local_peer_of(int socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return {};
  return {peer.pid, peer.uid == geteuid()};
}

Error peer_out_of_descriptors() {
  return {Code::kUnavailable, "the peer has run out of file descriptors: raise its `ulimit -n`"};
}

Error connection_error(int number) {
  if (number == ECONNREFUSED) {
    return {Code::kOwnerGone,
            "connection refused: the owner has exited or closed its engine, or is not at this "
            "address"};
  }
  if (number == 0) return {Code::kPeerLost, "the peer exited or closed the connection"};
  return {Code::kPeerLost, "the connection was lost: " + errno_text(number)};
}

}  // namespace ferry
