#include "copy/device_ipc/export_socket.hpp"

#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <optional>

#include "base/codec.hpp"
#include "base/threads.hpp"
#include "base/waker.hpp"
#include "net/sockets.hpp"

namespace ferry {

struct ExportSocket::State {
  struct Importer {
    UniqueFd socket;
    std::shared_ptr<const void> keeper;
  };

  // Takes in new importers and drops those that have hung up. False if descriptors have run out.
  bool update();

  UniqueFd listener;
  Handler handler;

  std::mutex mutex;
  std::vector<std::shared_ptr<Importer>> importers;
  bool closed = false;
  bool listening = true;  // Stays true after the close, until all earlier connections are accepted.
  std::function<void()> on_released;
};

namespace {

constexpr int kAnswerMilliseconds = 1000;
constexpr size_t kMaxReplyBytes = 1024;

SocketAddress address_named(const Token& name) {
  SocketAddress address;
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  // The leading zero byte makes the name abstract, so that it ends with its process.
  char* end = local->sun_path + 1 + std::sprintf(local->sun_path + 1, "tensorferry-export-");
  for (unsigned char byte : bytes_of(name)) end += std::sprintf(end, "%02x", byte);
  address.length = end - reinterpret_cast<char*>(local);
  return address;
}

UniqueFd packet_socket() {
  UniqueFd made = UniqueFd::open(
      [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!made) throw_errno("socket");
  return made;
}

bool is_same_user(const UniqueFd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

short events_on(const UniqueFd& socket, int milliseconds) {
  pollfd watched{socket.get(), POLLIN, 0};
  Instant deadline = now() + std::chrono::milliseconds(milliseconds);
  while (poll(&watched, 1, milliseconds) < 0 && errno == EINTR && now() < deadline) {
  }
  return watched.revents;
}

// A message of one run of bytes, with room for one descriptor.
struct Packet {
  explicit Packet(std::string& bytes) : run{bytes.data(), bytes.size()} {
    header.msg_iov = &run;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec run;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{};
};

// A reply is one byte that says whether it succeeded, and then its body or the cause.
void answer(ExportSocket::State& state, ExportSocket::State::Importer& importer) {
  std::string request(ExportConnection::kMaxRequestBytes, 0);
  ssize_t length = recv(importer.socket.get(), request.data(), request.size(), 0);
  if (length <= 0) return;
  ExportReply reply;
  Status status =
      attempt([&] { reply = state.handler(std::string_view(request).substr(0, length)); });
  importer.keeper = std::move(reply.keeper);
  std::string bytes = char{status.ok()} + (status.ok() ? reply.body : status.cause);
  Packet packet(bytes);
  if (int fd = reply.descriptor.get(); fd >= 0) {
    *CMSG_FIRSTHDR(&packet.header) = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(CMSG_FIRSTHDR(&packet.header)), &fd, sizeof fd);
  } else {
    packet.header.msg_controllen = 0;
  }
  sendmsg(importer.socket.get(), &packet.header, MSG_NOSIGNAL);
}

class ExportServer {
 public:
  void add(std::shared_ptr<ExportSocket::State> state) {
    std::lock_guard lock(mutex_);
    if (!waker_) {
      auto waker = std::make_shared<Waker<bool>>();
      start_thread("ferry-exports", [this, waker] { run(*waker); }).detach();
      waker_ = std::move(waker);
    }
    states_.push_back(std::move(state));
    waker_->post(true);
  }

  void wake() {
    std::lock_guard lock(mutex_);
    if (waker_) waker_->post(true);
  }

 private:
  using State = ExportSocket::State;

  void run(Waker<bool>& waker) {
    for (bool more = true; more;) {
      bool fine = false;
      attempt([&] {
        waker.take();
        std::vector<std::shared_ptr<State>> states = states_to_serve();
        more = !states.empty();
        fine = !more || serve(states, waker);
      });
      if (!fine) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  std::vector<std::shared_ptr<State>> states_to_serve() {
    std::lock_guard lock(mutex_);
    std::erase_if(states_, [](const auto& state) {
      std::lock_guard own(state->mutex);
      return !state->listening && state->importers.empty();
    });
    if (states_.empty()) waker_.reset();
    return states_;
  }

  // Sleeps until something happens, and deals with that. False if descriptors have run out.
  static bool serve(const std::vector<std::shared_ptr<State>>& states, Waker<bool>& waker) {
    std::vector<pollfd> watched;
    std::vector<std::pair<State*, std::shared_ptr<State::Importer>>> sources;
    for (const auto& state : states) {
      std::lock_guard lock(state->mutex);
      if (state->listening) sources.emplace_back(state.get(), nullptr);
      for (const auto& importer : state->importers) sources.emplace_back(state.get(), importer);
    }
    for (const auto& [state, importer] : sources)
      watched.push_back({(importer ? importer->socket : state->listener).get(), POLLIN, 0});
    watched.push_back({waker.fd(), POLLIN, 0});
    bool fine = poll(watched.data(), watched.size(), -1) >= 0;
    for (size_t i = 0; i < sources.size(); ++i) {
      auto [state, importer] = std::move(sources[i]);
      if (importer && watched[i].revents == POLLIN) {
        answer(*state, *importer);
      } else if (watched[i].revents != 0) {
        fine &= state->update();
      }
    }
    return fine;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<State>> states_;
  std::shared_ptr<Waker<bool>> waker_;  // Set while the thread runs.
};

[[noreturn]] void throw_refused(const std::string& cause) {
  throw Error(Code::kPathRefused, "the owner of the device memory " + cause);
}

}  // namespace

bool ExportSocket::State::update() {
  std::vector<std::shared_ptr<Importer>> gone;  // Their keepers end after the lock is released.
  std::unique_lock lock(mutex);
  bool starved = false;
  while (listening) {
    UniqueFd socket = accept_from(listener);
    if (!socket) {
      starved = errno == EMFILE || errno == ENFILE || errno == ENOMEM;
      listening = !closed || starved;
      break;
    }
    if (is_same_user(socket)) importers.push_back(std::make_shared<Importer>(std::move(socket)));
  }
  std::erase_if(importers, [&](const auto& importer) {
    if ((events_on(importer->socket, 0) & ~POLLIN) == 0) return false;
    gone.push_back(importer);
    return true;
  });
  if (listening || !importers.empty() || !on_released) return !starved;
  std::function<void()> released = std::exchange(on_released, nullptr);
  lock.unlock();
  attempt(released);
  return true;
}

ExportSocket::ExportSocket(const Token& name, Handler handler) : state_(std::make_shared<State>()) {
  state_->handler = std::move(handler);
  state_->listener = packet_socket();
  listen_on(state_->listener, address_named(name));
  per_process<ExportServer>().add(state_);
}

void ExportSocket::close(std::function<void()> on_released) {
  std::shared_ptr<State> state = std::exchange(state_, nullptr);
  if (!state) return;
  std::unique_lock lock(state->mutex);
  // The kernel refuses connections from here on, and keeps the earlier ones for `accept`.
  shutdown(state->listener.get(), SHUT_RDWR);
  state->closed = true;
  state->on_released = std::move(on_released);
  lock.unlock();
  attempt([&] { state->update(); });
  attempt([] { per_process<ExportServer>().wake(); });
}

ExportConnection::ExportConnection(const Token& name) {
  Status status = attempt([&] {
    SocketAddress address = address_named(name);
    socket_ = packet_socket();
    if (connect(socket_.get(), address.get(), address.length) != 0) throw_errno("connect");
  });
  if (!status.ok()) throw_refused("cannot be reached: " + status.cause);
  if (!is_same_user(socket_)) throw_refused("runs as another user");
}

ExportReply ExportConnection::ask(std::string_view request) {
  if (send(socket_.get(), request.data(), request.size(), MSG_NOSIGNAL) < 0)
    throw_refused("cannot be reached: " + errno_text());
  if (events_on(socket_, kAnswerMilliseconds) == 0) throw_refused("did not answer within a second");
  std::string bytes(kMaxReplyBytes, 0);
  Packet packet(bytes);
  ExportReply reply;
  ssize_t length = 0;
  reply.descriptor = UniqueFd::open([&] {
    int fd = -1;
    length = recvmsg(socket_.get(), &packet.header, MSG_CMSG_CLOEXEC);
    cmsghdr* rights = length > 0 ? CMSG_FIRSTHDR(&packet.header) : nullptr;
    if (rights && rights->cmsg_type == SCM_RIGHTS) std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    return fd;
  });
  if (length <= 0) throw_refused("has gone");
  if (packet.header.msg_flags & MSG_CTRUNC)
    throw_refused("sent a descriptor that we have no room for (raise `ulimit -n`)");
  reply.body = bytes.substr(1, length - 1);
  if (!bytes[0]) throw_refused("answered: " + printable(reply.body));
  return reply;
}

}  // namespace ferry
