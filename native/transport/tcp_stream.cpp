#include "transport/tcp_stream.hpp"

#include <fcntl.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "base/threads.hpp"
#include "memory/layout.hpp"
#include "transport/pacing.hpp"
#include "transport/sockets.hpp"

namespace ferry {
namespace {

constexpr int kPipeBytes = 1 * MiB;
// A user's pipes share 64 MiB by default. Past that, all of their programs get tiny ones.
constexpr int kMaxPipes = 8;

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

struct TcpStream::PagePipe : Pipe {
  struct Count {
    std::atomic<int> value{0};
  };

  ~PagePipe() { --count.value; }

  Count& count = per_process<Count>();
  const bool usable =
      ++count.value <= kMaxPipes && writer && fcntl(writer.get(), F_SETPIPE_SZ, kPipeBytes) >= 0;
};

TcpStream::TcpStream(Descriptor socket) : Stream(std::move(socket)) {
  set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1);
  // Frees the idle connections of a host that has vanished, after two minutes.
  set_option(fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(fd(), IPPROTO_TCP, TCP_KEEPCNT, 6);
}

TcpStream::~TcpStream() = default;

size_t TcpStream::send(std::span<const iovec> runs, Options options) {
  if (!drain()) return 0;
  if (options.by_page) {
    if (size_t sent = send_pages(runs)) return sent;
  }
  return transmit({SYS_sendto, SYS_sendmsg}, fd(), runs,
                  MSG_NOSIGNAL | (options.more ? MSG_MORE : 0));
}

// Returns 0 where pages cannot be had. A plain send then works, or tells why not.
size_t TcpStream::send_pages(std::span<const iovec> runs) {
  if (pipe_refused_) return 0;
  if (!pipe_) pipe_ = std::make_unique<PagePipe>();
  if (!pipe_->usable) {
    pipe_.reset();
    pipe_refused_ = true;
    return 0;
  }
  ssize_t taken = vmsplice(pipe_->writer.get(), runs.data(), runs.size(), SPLICE_F_NONBLOCK);
  if (taken <= 0) return 0;
  in_pipe_ = taken;
  pipe_used_ = true;
  drain();
  return taken;
}

bool TcpStream::drain() {
  while (in_pipe_ > 0) {
    // splice has no MSG_NOSIGNAL, and only our own threads block SIGPIPE.
    if (!on_own_thread()) return false;
    ssize_t sent = splice(pipe_->reader.get(), nullptr, fd(), nullptr, in_pipe_, SPLICE_F_NONBLOCK);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (sent <= 0) throw connection_error(sent == 0 ? 0 : errno);
    in_pipe_ -= sent;
  }
  return true;
}

uint64_t TcpStream::undelivered() {
  int in_socket = 0;
  ioctl(fd(), SIOCOUTQ, &in_socket);
  return in_pipe_ + in_socket;
}

size_t TcpStream::receive(std::span<const iovec> runs, Options) {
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

void TcpStream::tidy() {
  if (!std::exchange(pipe_used_, false) && in_pipe_ == 0) pipe_.reset();
  pipe_refused_ = false;
}

}  // namespace ferry
