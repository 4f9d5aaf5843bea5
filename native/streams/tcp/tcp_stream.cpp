#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "net/stream.hpp"
#include "streams/tcp/pacing.hpp"
#include "streams/tcp/tls_stream.hpp"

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

class TcpStream final : public Stream {
 public:
  TcpStream(const StreamType& type, UniqueFd socket) : Stream(type, std::move(socket)) {
    set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1);
    // Frees the idle connections of a host that has vanished, after two minutes.
    set_option(fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd(), IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set_option(fd(), IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set_option(fd(), IPPROTO_TCP, TCP_KEEPCNT, 6);
  }

  std::unique_ptr<EncryptedStream> encrypt(Role role, const Digest& key) const override {
    return make_tls_stream(*this, role, key);
  }

  size_t send(std::span<const iovec> runs) override {
    if (std::optional<size_t> moved = send_raw(runs)) return *moved;
    throw connection_error(EFAULT);
  }

  std::optional<size_t> send_raw(std::span<const iovec> runs) override {
    size_t moved = transmit({SYS_sendto, SYS_sendmsg}, fd(), runs, MSG_NOSIGNAL);
    return moved == kUnmapped ? std::nullopt : std::optional(moved);
  }

  size_t receive(std::span<const iovec> runs, bool) override {
    size_t moved = transmit({SYS_recvfrom, SYS_recvmsg}, fd(), runs, 0);
    if (moved > 0 && !std::exchange(connected_, true)) resume_pacing_if_far(fd());
    return moved;
  }

  size_t send_hint() override { return 2 * MiB; }

  uint64_t undelivered() override {
    int in_socket = 0;
    ioctl(fd(), SIOCOUTQ, &in_socket);
    return in_socket;
  }

  std::optional<uint32_t> prepare_to_sleep(Wants wants) override {
    uint32_t events = 0;
    if (wants.input) events |= EPOLLIN;
    if (wants.output) events |= EPOLLOUT;
    return events != 0 ? events : EPOLLRDHUP;
  }

 private:
  bool connected_ = false;
};

UniqueFd tcp_socket(const SocketAddress& address) {
  UniqueFd socket = socket_for(address);
  start_without_pacing(socket.get());
  // A client needs it too, or its ephemeral port would bar a later listener through TIME_WAIT.
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  return socket;
}

struct Tcp final : StreamType {
  Tcp() : StreamType({.name = "tcp", .bit = 4, .priority = 10}, Reach::kAddress, 4 * MiB) {}

  UniqueFd listen(const Token&, const Endpoint& endpoint) const override {
    SocketAddress address = address_of(endpoint);
    UniqueFd socket = tcp_socket(address);
    if (address.storage.ss_family == AF_INET6)
      set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
    listen_on(socket, address);
    return socket;
  }

  std::unique_ptr<Stream> accept(UniqueFd& socket) const override {
    return std::make_unique<TcpStream>(*this, std::move(socket));
  }

  std::unique_ptr<Stream> connect(const Token&, const Endpoint& endpoint) const override {
    SocketAddress address = address_of(endpoint);
    UniqueFd socket = tcp_socket(address);
    if (::connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS)
      throw connection_error(errno);
    return accept(socket);
  }

  void probe_often(int socket) const override {
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 120);
  }

  PathState state_of_path(int socket) const override {
    constexpr uint32_t kAnsweredMilliseconds = 800, kSilentMilliseconds = 2200;
    tcp_info info{};
    socklen_t length = sizeof info;
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length);
    uint32_t quiet = std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv);
    if (quiet < kAnsweredMilliseconds) return PathState::kAnswers;
    // A frozen peer's full buffer makes probes rare, so the one that is on its way does not count.
    bool unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    return unanswered && quiet >= kSilentMilliseconds ? PathState::kSilent : PathState::kUncertain;
  }
};

const bool added = add_transport(new Tcp());

}  // namespace
}  // namespace ferry
