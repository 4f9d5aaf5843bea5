#include "engine/server.hpp"

#include <sys/epoll.h>

#include "engine/session.hpp"
#include "transport/tcp_stream.hpp"

namespace ferry {

// Past this, the oldest unfinished handshake makes room, so silent strangers cannot lock peers out.
constexpr size_t kMaxHandshakes = 2048;

class Server::Listener final : public Pollable {
 public:
  Listener(Descriptor socket, Reactor& reactor, std::function<void(Descriptor)> adopt)
      : socket_(std::move(socket)), reactor_(reactor), adopt_(std::move(adopt)) {}

  void open() { reactor_.add(socket_.get(), EPOLLIN, shared_from_this()); }

  Pulse poll(bool) override {
    std::lock_guard lock(mutex_);
    if (!socket_) return Pulse::kEnded;
    if (Descriptor accepted = accept_from(socket_)) {
      attempt([&] { adopt_(std::move(accepted)); });
      return Pulse::kWorked;
    }
    // The connection stays queued and would wake us without end.
    if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
      reactor_.listen_for(socket_.get(), 0);
      paused_ = true;
    }
    return Pulse::kIdle;
  }

  bool rest() override { return true; }

  void resume() {
    std::lock_guard lock(mutex_);
    if (socket_ && std::exchange(paused_, false)) reactor_.listen_for(socket_.get(), EPOLLIN);
  }

  void close() {
    std::lock_guard lock(mutex_);
    reactor_.remove(socket_.get());
    // Frees the port even while a child that has just been forked holds the socket.
    shutdown(socket_.get(), SHUT_RDWR);
    socket_.reset();
  }

 private:
  std::mutex mutex_;
  Descriptor socket_;
  Reactor& reactor_;
  std::function<void(Descriptor)> adopt_;
  bool paused_ = false;
};

uint16_t Server::listen(const Endpoint& endpoint) {
  Descriptor socket = listen_tcp(endpoint);
  uint16_t port = port_of(socket);
  add_listener(std::move(socket), false);
  if (context_->settings.transports.has_local()) add_listener(listen_local(context_->id), true);
  return port;
}

void Server::add_listener(Descriptor socket, bool local) {
  listeners_.push_back(std::make_shared<Listener>(
      std::move(socket), context_->reactors.front(),
      [this, local](Descriptor accepted) { adopt(std::move(accepted), local); }));
  listeners_.back()->open();
}

void Server::adopt(Descriptor socket, bool local) {
  std::unique_ptr<Stream> stream;
  if (local) {
    stream = std::make_unique<RingStream>(std::move(socket), RingStream::kOwner);
  } else {
    stream = std::make_unique<TcpStream>(std::move(socket));
  }
  auto session = std::make_shared<Session>(std::move(stream), context_, shared_from_this());
  std::shared_ptr<Session> oldest;
  {
    std::lock_guard lock(mutex_);
    if (in_handshake_.size() >= kMaxHandshakes) oldest = sessions_[in_handshake_.front()].session;
    Entry& entry = sessions_[session.get()];
    entry.session = session;
    entry.in_handshake = in_handshake_.insert(in_handshake_.end(), session.get());
  }
  if (oldest) oldest->close({Code::kUnavailable, "too many handshakes"});
  session->open();
}

template <class Wanted>
std::vector<std::shared_ptr<Session>> Server::sessions_where(Wanted wanted) {
  std::vector<std::shared_ptr<Session>> found;
  std::lock_guard lock(mutex_);
  for (const auto& [_, entry] : sessions_) {
    if (wanted(entry)) found.push_back(entry.session);
  }
  return found;
}

void Server::admit(Session& session, uint64_t link, uint64_t epoch) {
  {
    std::lock_guard lock(mutex_);
    Entry& entry = sessions_.at(&session);
    entry.link = link;
    entry.epoch = epoch;
    in_handshake_.erase(*std::exchange(entry.in_handshake, std::nullopt));
  }
  if (epoch == 0) return;
  for (const auto& earlier : sessions_where([&](const Entry& entry) {
         return !entry.in_handshake && entry.link == link && entry.epoch < epoch;
       })) {
    earlier->close({Code::kPeerLost, "the peer has reconnected"});
  }
}

void Server::forget(Session& session) {
  std::lock_guard lock(mutex_);
  auto entry = sessions_.extract(&session);
  if (entry && entry.mapped().in_handshake) in_handshake_.erase(*entry.mapped().in_handshake);
}

void Server::tidy() {
  for (const auto& listener : listeners_) listener->resume();
  for (const auto& session : sessions_where([](const Entry&) { return true; })) session->tidy();
}

void Server::close() {
  for (const auto& listener : listeners_) listener->close();
  for (const auto& session : sessions_where([](const Entry&) { return true; })) {
    session->close(engine_gone());
  }
}

size_t Server::session_count() {
  std::lock_guard lock(mutex_);
  return sessions_.size();
}

}  // namespace ferry
