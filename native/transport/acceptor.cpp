#include "transport/acceptor.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "transport/ring_stream.hpp"
#include "transport/tcp_stream.hpp"

namespace ferry {

namespace {

Descriptor spare_descriptor() {
  return Descriptor::open([] { return eventfd(0, EFD_CLOEXEC); });
}

void refuse(const Descriptor& socket) {
  Preamble refusal{.magic = kMagicNoDescriptors};
  send(socket.get(), &refusal, sizeof refusal, MSG_NOSIGNAL);
}

}  // namespace

void Acceptor::open() {
  spare_ = spare_descriptor();
  reactor_.add(socket_.get(), EPOLLIN, shared_from_this());
}

void Acceptor::adopt(Descriptor accepted) {
  if (!local_) return adopt_(std::make_unique<TcpStream>(std::move(accepted)));
  Descriptor rings;
  if (!attempt([&] { rings = RingStream::make_rings(); }).ok()) return refuse(accepted);
  adopt_(std::make_unique<RingStream>(std::move(accepted), rings));
}

Pulse Acceptor::poll(bool) {
  std::lock_guard lock(mutex_);
  if (!socket_) return Pulse::kEnded;
  if (Descriptor accepted = accept_from(socket_)) {
    attempt([&] { adopt(std::move(accepted)); });
    return Pulse::kWorked;
  }
  if ((errno == EMFILE || errno == ENFILE) && spare_) {
    spare_.reset();
    if (Descriptor accepted = accept_from(socket_)) refuse(accepted);
    spare_ = spare_descriptor();
    return Pulse::kIdle;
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
  if (socket_ && !spare_) spare_ = spare_descriptor();
  if (socket_ && std::exchange(paused_, false)) reactor_.listen_for(socket_.get(), EPOLLIN);
}

void Acceptor::close() {
  std::lock_guard lock(mutex_);
  reactor_.remove(socket_.get());
  // Frees the port even while a child that has just been forked holds the socket.
  shutdown(socket_.get(), SHUT_RDWR);
  socket_.reset();
  spare_.reset();
}

}  // namespace ferry
