#include "net/sockets.hpp"

#include <netdb.h>
#include <netinet/in.h>

#include <cstring>

namespace ferry {
namespace {

// The port is at the same place in both families.
uint16_t port_in(const SocketAddress& address) {
  return ntohs(reinterpret_cast<const sockaddr_in*>(&address.storage)->sin_port);
}

std::array<uint8_t, 16> ip_in(const SocketAddress& address) {
  std::array<uint8_t, 16> ip{};
  if (address.storage.ss_family == AF_INET6) {
    std::memcpy(ip.data(), &reinterpret_cast<const sockaddr_in6*>(&address.storage)->sin6_addr, 16);
  } else {
    ip[10] = ip[11] = 0xff;
    std::memcpy(&ip[12], &reinterpret_cast<const sockaddr_in*>(&address.storage)->sin_addr, 4);
  }
  return ip;
}

HostEnds ends_of(const SocketAddress& client, const SocketAddress& server) {
  if (ip_in(client) != ip_in(server)) return {};
  return {ip_in(client), port_in(client), port_in(server)};
}

SocketAddress own_address_of(int socket) {
  SocketAddress address;
  if (getsockname(socket, address.get(), &address.length) != 0) throw_errno("getsockname");
  return address;
}

}  // namespace

SocketAddress address_of(const Endpoint& endpoint) {
  addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found;
  if (getaddrinfo(endpoint.ip.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found) != 0)
    throw Error(Code::kInvalid, "'" + endpoint.ip + "' is not an IP address");
  SocketAddress address{.length = found->ai_addrlen};
  std::memcpy(&address.storage, found->ai_addr, address.length);
  freeaddrinfo(found);
  return address;
}

UniqueFd socket_for(const SocketAddress& address) {
  auto made = UniqueFd::open([&] {
    return socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  if (!made) throw_errno("socket");
  return made;
}

void listen_on(const UniqueFd& socket, SocketAddress address) {
  if (bind(socket.get(), address.get(), address.length) != 0) throw_errno("bind");
  if (listen(socket.get(), SOMAXCONN) != 0) throw_errno("listen");
}

uint16_t port_of(const UniqueFd& socket) { return port_in(own_address_of(socket.get())); }

UniqueFd accept_from(const UniqueFd& listener) {
  return UniqueFd::open(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

HostEnds ends_seen_by_client(int socket, const Endpoint& server) {
  return ends_of(own_address_of(socket), address_of(server));
}

HostEnds ends_seen_by_server(int socket) {
  SocketAddress client;
  if (getpeername(socket, client.get(), &client.length) != 0) return {};
  return ends_of(client, own_address_of(socket));
}

bool peer_is_on_loopback(int socket) {
  SocketAddress address;
  if (getpeername(socket, address.get(), &address.length) != 0) return false;
  if (address.storage.ss_family == AF_INET) {
    return ntohl(reinterpret_cast<sockaddr_in*>(&address.storage)->sin_addr.s_addr) >> 24 == 127;
  }
  const in6_addr& ip = reinterpret_cast<sockaddr_in6*>(&address.storage)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ip) || (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == 127);
}

std::string peer_host_of(int socket) {
  SocketAddress address;
  if (getpeername(socket, address.get(), &address.length) != 0) return "unknown";
  char host[NI_MAXHOST];
  return address.storage.ss_family != AF_UNIX &&
                 getnameinfo(address.get(), address.length, host, sizeof host, nullptr, 0,
                             NI_NUMERICHOST) == 0
             ? host
             : "local";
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
