#include "net/listener.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

namespace ferry {
namespace {

constexpr Duration kHandshakeTime = std::chrono::seconds(10);
// Past this, the oldest unfinished handshake makes room, so silent strangers cannot lock peers out.
constexpr size_t kMaxHandshakes = 2048;

UniqueFd spare_descriptor() {
  return UniqueFd::open([] { return eventfd(0, EFD_CLOEXEC); });
}

void refuse_for_want_of_descriptors(const UniqueFd& socket) {
  Preamble refusal{.magic = kMagicNoDescriptors};
  log(Level::kWarning, "refused a connection: " + errno_text(EMFILE));
  if (socket) send(socket.get(), &refusal, sizeof refusal, MSG_NOSIGNAL);
}

}  // namespace

class Listener::Acceptor final : public Pollable {
 public:
  Acceptor(Listener& listener, const StreamType& type, UniqueFd socket, Reactor& reactor)
      : listener_(listener), type_(type), socket_(std::move(socket)), reactor_(reactor) {}

  void open() { reactor_.add(socket_.get(), EPOLLIN, shared_from_this()); }

  PollResult poll(bool) override {
    std::lock_guard lock(mutex_);
    if (!socket_) return PollResult::kEnded;
    if (UniqueFd accepted = accept_from(socket_)) {
      if (!attempt([&] { listener_.adopt(type_.accept(accepted)); }).ok())
        refuse_for_want_of_descriptors(accepted);
      return PollResult::kWorked;
    }
    if ((errno == EMFILE || errno == ENFILE) && spare_) {
      spare_.reset();
      refuse_for_want_of_descriptors(accept_from(socket_));
      spare_ = spare_descriptor();
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
      // The connection stays queued and would wake us without end.
      reactor_.listen_for(socket_.get(), 0);
      paused_ = true;
    }
    return PollResult::kIdle;
  }

  bool rest() override { return true; }

  void resume() {
    std::lock_guard lock(mutex_);
    if (socket_ && !spare_) spare_ = spare_descriptor();
    if (socket_ && std::exchange(paused_, false)) reactor_.listen_for(socket_.get(), EPOLLIN);
  }

  void close() {
    std::lock_guard lock(mutex_);
    reactor_.remove(socket_.get());
    // Frees the port even while a child that has just been forked holds the socket.
    shutdown(socket_.get(), SHUT_RDWR);
    socket_.reset();
    spare_.reset();
  }

 private:
  Listener& listener_;
  const StreamType& type_;
  std::mutex mutex_;
  UniqueFd socket_;
  // Given up for a moment when descriptors have run out, to accept a peer and tell it so.
  UniqueFd spare_ = spare_descriptor();
  Reactor& reactor_;
  bool paused_ = false;
};

void Listener::open(Network& network, const Endpoint& endpoint, Adopt adopt) {
  adopt_ = std::move(adopt);
  for (const StreamType* type : stream_types()) {
    bool has_port = type->reach == StreamType::Reach::kAddress;
    if (!has_port && !uses(network.settings.transports, *type)) continue;
    UniqueFd socket = type->listen(id_, endpoint);
    if (!socket) continue;
    if (has_port) port_ = port_of(socket);
    acceptors_.push_back(
        std::make_shared<Acceptor>(*this, *type, std::move(socket), network.reactors.front()));
  }
  for (const auto& acceptor : acceptors_) acceptor->open();
}

void Listener::adopt(std::unique_ptr<Stream> stream) {
  end_handshakes({}, kMaxHandshakes - 1,
                 {Code::kUnavailable, "too many handshakes were unfinished"});
  std::shared_ptr<Connection> connection = adopt_(std::move(stream));
  std::lock_guard lock(mutex_);
  handshakes_.emplace_back(connection, now());
}

void Listener::end_handshakes(Instant limit, size_t most, const Status& why) {
  std::vector<std::shared_ptr<Connection>> ended, seen;  // Both outlive the lock.
  std::unique_lock lock(mutex_);
  if (limit == Instant{} && handshakes_.size() <= most) return;
  std::erase_if(handshakes_, [&](const auto& each) {
    const auto& connection = seen.emplace_back(each.first.lock());
    return !connection || connection->established();
  });
  for (; !handshakes_.empty() && (handshakes_.size() > most || handshakes_.front().second < limit);
       handshakes_.pop_front()) {
    ended.push_back(handshakes_.front().first.lock());
  }
  lock.unlock();
  for (const auto& connection : ended) connection->close_if_opening(why);
}

void Listener::tidy() {
  for (const auto& acceptor : acceptors_) acceptor->resume();
  end_handshakes(now() - kHandshakeTime, SIZE_MAX, {Code::kTimeout, "the handshake took too long"});
}

void Listener::close() {
  for (const auto& acceptor : acceptors_) acceptor->close();
  end_handshakes(now(), 0, {Code::kCancelled, "the listener was closed"});
}

}  // namespace ferry
