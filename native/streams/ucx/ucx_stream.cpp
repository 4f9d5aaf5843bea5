#include "streams/ucx/ucx_stream.hpp"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "base/codec.hpp"
#include "base/threads.hpp"
#include "net/sockets.hpp"

namespace ferry {

constexpr uint64_t kMaxAddressBytes = 64 * KiB;
// It must pass well before UCX's own timeout of 30 s, which an old UCX does not survive.
constexpr Duration kGreetingTime = std::chrono::seconds(15);
constexpr Duration kMaxNap = std::chrono::milliseconds(50);

UcxStream::UcxStream(const StreamType& type, const Stream& socket)
    : Stream(type, UniqueFd::open([] { return epoll_create1(EPOLL_CLOEXEC); })),
      worker_(peer_is_on_loopback(socket.fd())),
      timer_(UniqueFd::open(
          [] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK); })) {
  watch(socket.fd(), EPOLL_CTL_ADD, EPOLLIN);
  watch(worker_.fd(), EPOLL_CTL_ADD, EPOLLIN);
  watch(timer_.get(), EPOLL_CTL_ADD, EPOLLIN);
}

void UcxStream::watch(int descriptor, int operation, uint32_t events) {
  epoll_event event{};
  event.events = events;
  if (epoll_ctl(fd(), operation, descriptor, &event) != 0) throw_errno("epoll_ctl");
}

void UcxStream::take_over(Handover handover) {
  socket_ = std::move(handover);
  Encoder(socket_.unsent).put_list<char>(worker_.address());
  exchange_addresses();
}

void UcxStream::exchange_addresses() {
  if (!socket_.unsent.empty()) {
    iovec run{socket_.unsent.data(), socket_.unsent.size()};
    socket_.unsent.erase(0, socket_.stream->send({&run, 1}));
    watch(socket_.stream->fd(), EPOLL_CTL_MOD,
          socket_.unsent.empty() ? EPOLLIN : EPOLLIN | EPOLLOUT);
  }
  char bytes[4 * KiB];
  iovec room{bytes, sizeof bytes};
  socket_.unread.append(bytes, socket_.stream->receive({&room, 1}, false));
  if (worker_.connected()) {
    if (!socket_.unread.empty()) throw_malformed("it sent on the socket after changing to UCX");
    return;
  }
  if (socket_.unread.size() < sizeof(uint64_t)) return;
  auto length = Decoder(socket_.unread).get<uint64_t>();
  if (length <= sizeof(uint64_t) || length > kMaxAddressBytes)
    throw_malformed("its UCX address has an invalid length");
  if (socket_.unread.size() < sizeof length + length) return;
  worker_.connect(socket_.unread.substr(sizeof length));
  connected_at_ = now();
  socket_.unread.clear();
}

void UcxStream::on_signal() {
  itimerspec off{};
  timerfd_settime(timer_.get(), 0, &off, nullptr);
  if (worker_.connected()) {
    // What UCX has delivered is still to be received, so the loss is only noted.
    hung_up_ = hung_up_ || !attempt([this] { exchange_addresses(); }).ok();
  } else {
    exchange_addresses();
  }
  progress();
}

bool UcxStream::unanswered() const {
  // A peer that hangs up this late has given up on us, as a listener does after 10 s.
  return worker_.connected() && !worker_.greeted() &&
         now() - connected_at_ >= (hung_up_ ? kGreetingTime / 3 : kGreetingTime);
}

void UcxStream::progress() {
  if (unanswered()) return;
  // Until both addresses are known, the peer's first messages wait.
  for (int turn = 0; turn < 16 && worker_.connected() && worker_.progress(); ++turn)
    last_event_ = now();
  if (!worker_.greeted()) worker_.arrived();
}

void UcxStream::throw_if_lost() const {
  if (unanswered()) {
    throw Error(Code::kUnavailable,
                "the peer answers over tcp, but nothing came from it through UCX: check the "
                "fabric, UCX_TLS and UCX_NET_DEVICES");
  }
  if (hung_up_) throw connection_error(0);
  if (const char* cause = worker_.failure()) {
    throw Error(Code::kPeerLost, std::string("UCX lost the peer: ") + cause);
  }
}

Span UcxStream::room(bool on_device) {
  if (worker_.next_to_fill().nbytes == 0) progress();
  Span room = worker_.next_to_fill(on_device);
  send_blocked_ = room.nbytes == 0;
  if (send_blocked_) throw_if_lost();
  return room;
}

void UcxStream::send_from_room(size_t nbytes) {
  worker_.send(nbytes);
  last_event_ = now();
}

size_t UcxStream::send_hint() { return ucx::Worker::kChunkBytes; }

size_t UcxStream::send(std::span<const iovec> runs) {
  Span buffer = room(false);
  if (buffer.nbytes == 0) return 0;
  size_t moved = copy_runs(runs, kIntoBuffer, {buffer.base, buffer.nbytes});
  send_from_room(moved);
  return moved;
}

Span UcxStream::arrived_anywhere() {
  if (worker_.arrived().nbytes == 0) progress();
  Span bytes = worker_.arrived();
  if (bytes.nbytes == 0) throw_if_lost();
  return bytes;
}

size_t UcxStream::receive(std::span<const iovec> runs, bool raw) {
  Span bytes = arrived_anywhere();
  if (bytes.nbytes == 0) return 0;
  size_t moved = copy_runs(runs, kOutOfBuffer, {bytes.base, bytes.nbytes}, raw);
  if (moved != kUnmapped) worker_.consume(moved);
  return moved;
}

bool UcxStream::drain() {
  if (worker_.undelivered() > 0) progress();
  if (worker_.undelivered() == 0) return true;
  if (worker_.arrived().nbytes == 0) throw_if_lost();
  return false;
}

std::optional<uint32_t> UcxStream::prepare_to_sleep(Wants wants) {
  if (!worker_.connected()) return EPOLLIN;
  progress();
  if (wants.input && worker_.arrived().nbytes > 0) return std::nullopt;
  if (wants.output &&
      (send_blocked_ ? worker_.next_to_fill().nbytes > 0 : worker_.undelivered() == 0)) {
    return std::nullopt;
  }
  throw_if_lost();
  if (worker_.arm()) {
    // The stream wakes now and then to see whether the greeting is overdue.
    if (!worker_.greeted()) wake_after(kMaxNap);
    return EPOLLIN;
  }
  // Over shared memory, UCX asks to be polled for as long as a frozen peer's queue is full.
  Duration quiet = now() - last_event_;
  if (quiet < kSpin) return std::nullopt;
  wake_after(std::min(quiet / 2, kMaxNap));
  return EPOLLIN;
}

void UcxStream::wake_after(Duration nap) {
  itimerspec timer{};
  timer.it_value.tv_nsec = std::chrono::nanoseconds(nap).count();
  timerfd_settime(timer_.get(), 0, &timer, nullptr);
}

namespace {

struct Ucx final : StreamType {
  // Starting UCX for further connections takes as long as moving 32 MiB.
  Ucx()
      : StreamType({.name = "ucx", .bit = 3, .priority = 20, .automatic = false}, Reach::kUpgrade,
                   32 * MiB) {}

  std::unique_ptr<Stream> upgrade(const Upgrade& upgrade) const override {
    return std::make_unique<UcxStream>(*this, upgrade.base);
  }
};

const bool added = add_transport(new Ucx());

}  // namespace
}  // namespace ferry
