#include "transport/tcp_stream.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/pacing.hpp"
#include "transport/sockets.hpp"

namespace ferry {
namespace {

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

struct SystemCall {
  long plain, vectored;
};

// Called directly, since sanitizers would object to a raw address that the kernel handles well.
size_t transmit(SystemCall call, int socket, std::span<const iovec> runs, int flags) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(runs.data());
  message.msg_iovlen = runs.size();
  // The plain calls spare the kernel two copies, which shows in a small round trip.
  ssize_t moved = runs.size() == 1 ? syscall(call.plain, socket, runs[0].iov_base, runs[0].iov_len,
                                             flags, nullptr, nullptr)
                                   : syscall(call.vectored, socket, &message, flags);
  if (moved > 0) return moved;
  if (moved == 0) throw connection_error(0);
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (errno == EFAULT) return Stream::kUnmapped;
  throw connection_error(errno);
}

}  // namespace

TcpStream::TcpStream(Descriptor socket) : Stream(std::move(socket)) {
  set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1);
  // Frees the idle connections of a host that has vanished, after two minutes.
  set_option(fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPCNT, 6);
}

size_t TcpStream::send(std::span<const iovec> runs) {
  size_t moved = transmit({SYS_sendto, SYS_sendmsg}, fd(), runs, MSG_NOSIGNAL);
  if (moved == kUnmapped) throw connection_error(EFAULT);
  return moved;
}

uint64_t TcpStream::undelivered() {
  int in_socket = 0;
  ioctl(fd(), SIOCOUTQ, &in_socket);
  return in_socket;
}

size_t TcpStream::receive(std::span<const iovec> runs, bool) {
  size_t moved = transmit({SYS_recvfrom, SYS_recvmsg}, fd(), runs, 0);
  if (moved > 0 && !std::exchange(connected_, true)) resume_pacing_if_far(fd());
  return moved;
}

std::optional<uint32_t> TcpStream::prepare_to_sleep(Wants wants) {
  uint32_t events = 0;
  if (wants.input) events |= EPOLLIN;
  if (wants.output) events |= EPOLLOUT;
  return events != 0 ? events : EPOLLRDHUP;
}

}  // namespace ferry
