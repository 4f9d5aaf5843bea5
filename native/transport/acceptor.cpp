#include "transport/acceptor.hpp"

#include <sys/epoll.h>

#include "transport/ring_stream.hpp"
#include "transport/tcp_stream.hpp"

namespace ferry {

void Acceptor::open() { reactor_.add(socket_.get(), EPOLLIN, shared_from_this()); }

Pulse Acceptor::poll(bool) {
  std::lock_guard lock(mutex_);
  if (!socket_) return Pulse::kEnded;
  if (Descriptor accepted = accept_from(socket_)) {
    attempt([&] {
      if (local_)
        return adopt_(std::make_unique<RingStream>(std::move(accepted), RingStream::kOwner));
      adopt_(std::make_unique<TcpStream>(std::move(accepted)));
    });
    return Pulse::kWorked;
  }
  // The connection stays queued and would wake us without end.
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
    reactor_.listen_for(socket_.get(), 0);
    paused_ = true;
  }
  return Pulse::kIdle;
}

void Acceptor::resume() {
  std::lock_guard lock(mutex_);
  if (socket_ && std::exchange(paused_, false)) reactor_.listen_for(socket_.get(), EPOLLIN);
}

void Acceptor::close() {
  std::lock_guard lock(mutex_);
  reactor_.remove(socket_.get());
  // Frees the port even while a child that has just been forked holds the socket.
  shutdown(socket_.get(), SHUT_RDWR);
  socket_.reset();
}

}  // namespace ferry
