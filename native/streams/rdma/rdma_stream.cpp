// The byte stream of an RDMA connection. A sender copies its bytes into a ring. It sends a few over
// the tcp connection on which the two ends met, and lets the receiver read more from the ring. That
// socket also carries what the rails tell each other, and shows the peer's death.

#include <sys/epoll.h>

#include "base/codec.hpp"
#include "streams/rdma/session.hpp"

namespace ferry::rdma {
namespace {

// Up to this size, bytes arrive sooner in the socket than by a read that it announces.
constexpr uint64_t kMaxInlineBytes = 16 * KiB;
constexpr uint64_t kReceiveBytes = 64 * KiB;
// A peer that keeps asking and never reads must not exhaust our memory.
constexpr uint64_t kMaxUnsentBytes = 16 * MiB;

// Positions count the bytes of the stream from its start.
struct Record {
  enum Kind : uint32_t {
    kGreeting,
    kRails,
    kBytes,   // The bytes at `position` follow.
    kStaged,  // `count` bytes at `position` are in the ring.
    kCredit,  // All before `position` has arrived, and `count` bytes of that are still unread.
    kResend,  // No rail works, so staged bytes are wanted in the socket.
  };

  Kind kind;
  uint32_t body_bytes = 0;
  uint64_t position = 0;
  uint64_t count = 0;
};

class RdmaStream final : public Stream {
 public:
  RdmaStream(const StreamType& type, const Upgrade& upgrade);
  ~RdmaStream() override { session_->close(); }

  void take_over(Handover handover) override;
  std::shared_ptr<Fabric> fabric() override { return session_; }

  size_t send(std::span<const iovec> runs) override;
  size_t receive(std::span<const iovec> runs, bool raw) override;
  size_t send_hint() override { return std::max<size_t>(room().size(), 1); }
  bool drain() override;
  uint64_t undelivered() override;
  void on_signal() override;
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;
  void tidy() override;

 private:
  // Bytes that the peer has staged, and that have not arrived.
  struct Gap {
    Extent range;
    std::shared_ptr<Batch> batch;
    bool asked = false;
  };

  void watch(int descriptor, int operation, uint32_t events);
  void progress();
  void read_socket();
  bool write_socket();
  void handle(const Record& record, std::string_view body);
  void announce(Extent range);
  void fill_gaps();
  void queue(Record record, std::string_view body = {});
  void queue_bytes(Extent range);
  uint64_t arrived() const { return gaps_.empty() ? announced_ : gaps_.front().range.offset; }
  std::span<std::byte> room() const;
  bool drained() const { return socket_.unsent.empty() && staged_until_ <= acknowledged_; }

  const bool tcp_allowed_;
  const std::shared_ptr<Session> session_;
  Handover socket_;
  uint32_t socket_events_ = EPOLLIN;
  Status lost_;
  bool started_ = false;  // A first RDMA read has worked.
  bool send_blocked_ = false;
  bool credit_due_ = false;

  uint64_t sent_ = 0, staged_until_ = 0, acknowledged_ = 0, freed_ = 0;
  uint64_t announced_ = 0, consumed_ = 0, credited_ = 0;
  std::deque<Gap> gaps_;
};

RdmaStream::RdmaStream(const StreamType& type, const Upgrade& upgrade)
    : Stream(type, UniqueFd::open([] { return epoll_create1(EPOLL_CLOEXEC); })),
      tcp_allowed_(upgrade.base_allowed),
      session_(std::make_shared<Session>(upgrade.network, upgrade.role, upgrade.peer_name)) {
  watch(upgrade.base.fd(), EPOLL_CTL_ADD, socket_events_);
  for (int descriptor : session_->descriptors()) watch(descriptor, EPOLL_CTL_ADD, EPOLLIN);
}

void RdmaStream::watch(int descriptor, int operation, uint32_t events) {
  epoll_event event{.events = events};
  if (epoll_ctl(fd(), operation, descriptor, &event) != 0) throw_errno("epoll_ctl");
}

void RdmaStream::take_over(Handover handover) {
  socket_ = std::move(handover);
  queue({Record::kGreeting}, session_->greeting());
  progress();
}

void RdmaStream::queue(Record record, std::string_view body) {
  record.body_bytes = body.size();
  socket_.unsent.append(bytes_of(record)).append(body);
}

void RdmaStream::queue_bytes(Extent range) {
  std::span<std::byte> ring = session_->outgoing();
  queue({.kind = Record::kBytes, .position = range.offset},
        {reinterpret_cast<char*>(&ring[range.offset % ring.size()]), range.length});
}

bool RdmaStream::write_socket() {
  bool flushed = false;
  Status written = attempt([&] {
    for (size_t moved = 1; moved > 0 && !socket_.unsent.empty(); socket_.unsent.erase(0, moved)) {
      iovec run{socket_.unsent.data(), socket_.unsent.size()};
      moved = socket_.stream->send({&run, 1});
    }
    flushed = socket_.stream->drain() && socket_.unsent.empty();
  });
  // What the peer sent before it went is still to be read, which then shows the loss.
  if (!written.ok()) socket_.unsent.clear();
  return flushed || !written.ok();
}

// The ring bounds what the peer may send, so the socket is read whether or not anyone receives.
void RdmaStream::read_socket() {
  thread_local std::array<char, kReceiveBytes> bytes;
  std::string& unread = socket_.unread;
  // The turns are counted, so that one peer cannot keep a thread.
  for (size_t moved = bytes.size(), turn = 0; moved == bytes.size() && turn < 32; ++turn) {
    size_t taken = 0;
    iovec room{bytes.data(), bytes.size()};
    unread.append(bytes.data(), moved = socket_.stream->receive({&room, 1}, false));
    while (unread.size() - taken >= sizeof(Record)) {
      Decoder in(std::string_view(unread).substr(taken));
      auto record = in.get<Record>();
      if (record.body_bytes > 1 * MiB) throw_malformed("an RDMA record is too long");
      if (in.rest().size() < record.body_bytes) break;
      handle(record, in.rest().substr(0, record.body_bytes));
      taken += sizeof record + record.body_bytes;
    }
    unread.erase(0, taken);
  }
}

void RdmaStream::announce(Extent range) {
  uint64_t size = session_->incoming().size();
  if (range.offset != announced_ || range.length == 0 ||
      range.length > std::min(size - announced_ % size, size - (announced_ - consumed_)))
    throw_malformed("it sent bytes for which the RDMA ring has no room");
  announced_ += range.length;
}

void RdmaStream::handle(const Record& record, std::string_view body) {
  if (record.kind == Record::kGreeting) return session_->hear_greeting(body);
  if (!session_->greeted()) throw_malformed("it did not begin with an RDMA greeting");
  uint64_t size = session_->incoming().size();
  switch (record.kind) {
    case Record::kRails: {
      std::vector<Rails::State> states;
      Decoder(body).get_rest(states);
      return session_->rails().hear(states);
    }
    case Record::kBytes: {
      auto gap =
          std::ranges::find(gaps_, record.position, [](auto& each) { return each.range.offset; });
      if (gap != gaps_.end() && gap->asked && gap->range.length == body.size()) {
        gaps_.erase(gap);
        credit_due_ = true;
      } else {
        announce({record.position, body.size()});
      }
      std::memcpy(&session_->incoming()[record.position % size], body.data(), body.size());
      return;
    }
    case Record::kStaged:
      if (record.count <= kMaxInlineBytes) throw_malformed("it staged too few bytes");
      announce({record.position, record.count});
      return gaps_.push_back({{record.position, record.count}});
    case Record::kCredit:
      if (record.position > sent_ || record.position < freed_ ||
          record.count > record.position - freed_)
        throw_malformed("it acknowledged bytes that were not sent");
      acknowledged_ = record.position;
      freed_ = record.position - record.count;
      return;
    case Record::kResend:
      if (!tcp_allowed_ || record.position < freed_ || record.position > sent_ ||
          record.count > std::min(sent_ - record.position, size - record.position % size) ||
          socket_.unsent.size() > kMaxUnsentBytes)
        throw_malformed("it asked again for bytes that it cannot have");
      return queue_bytes({record.position, record.count});
    default:
      throw_malformed("an RDMA record is of an unknown kind");
  }
}

void RdmaStream::fill_gaps() {
  // A sender waits to hear that its staged bytes have arrived.
  if (std::erase_if(gaps_,
                    [](Gap& gap) { return gap.batch && gap.batch->state == Batch::kLanded; }))
    credit_due_ = true;
  for (Gap& gap : gaps_) {
    Batch::State state = gap.batch ? gap.batch->state.load() : Batch::kInterrupted;
    if (state == Batch::kRefused) throw connection_error(0);
    if (state != Batch::kInterrupted || gap.asked) continue;
    gap.batch = session_->fetch({gap.range.offset % session_->incoming().size(), gap.range.length});
    if (gap.batch) continue;
    if (!tcp_allowed_ || session_->rails().why_down().empty()) return;
    gap.asked = true;
    queue({.kind = Record::kResend, .position = gap.range.offset, .count = gap.range.length});
  }
}

void RdmaStream::progress() {
  if (!lost_.ok()) return;
  lost_ = attempt([this] {
    Status read = attempt([this] { read_socket(); });
    session_->progress();
    fill_gaps();
    require(read);
    Rails& rails = session_->rails();
    if (!started_ && !(started_ = rails.live_count() > 0)) {
      if (std::string why = rails.why_down(); !why.empty()) throw Error(Code::kUnavailable, why);
    }
    if (auto states = rails.take_states()) {
      queue({Record::kRails},
            {reinterpret_cast<char*>(states->data()), states->size() * sizeof(Rails::State)});
    }
    if (std::exchange(credit_due_, false) ||
        consumed_ - credited_ > session_->incoming().size() / 4) {
      queue({.kind = Record::kCredit, .position = arrived(), .count = arrived() - consumed_});
      credited_ = consumed_;
    }
    write_socket();
  });
  // The peer may have been first to find the fabric dead, and then it has hung up.
  if (!started_ && lost_.code == Code::kPeerLost && session_->rails().has_failed())
    lost_ = {Code::kUnavailable, "the peer answers over tcp, but no RDMA read works"};
}

std::span<std::byte> RdmaStream::room() const {
  std::span<std::byte> ring = session_->outgoing();
  if (!started_) return {};
  // Four reads can then be on their way, over as many rails.
  uint64_t at = sent_ % ring.size();
  return ring.subspan(
      at, std::min({ring.size() - at, ring.size() - (sent_ - freed_), ring.size() / 4}));
}

size_t RdmaStream::send(std::span<const iovec> runs) {
  if (room().size() <= kMaxInlineBytes) progress();
  require(lost_);
  size_t moved = copy_runs(runs, kIntoBuffer, room());
  send_blocked_ = moved == 0;
  if (moved > kMaxInlineBytes) {
    queue({.kind = Record::kStaged, .position = sent_, .count = moved});
    staged_until_ = sent_ + moved;
  } else if (moved > 0) {
    queue_bytes({sent_, moved});
  }
  sent_ += moved;
  write_socket();
  return moved;
}

size_t RdmaStream::receive(std::span<const iovec> runs, bool raw) {
  if (arrived() == consumed_) progress();
  if (arrived() == consumed_) {
    require(lost_);
    return 0;
  }
  std::span<std::byte> ring = session_->incoming();
  uint64_t at = consumed_ % ring.size();
  size_t moved = copy_runs(
      runs, kOutOfBuffer, ring.subspan(at, std::min(ring.size() - at, arrived() - consumed_)), raw);
  if (moved == kUnmapped) return moved;
  consumed_ += moved;
  if (consumed_ - credited_ > ring.size() / 4) progress();
  return moved;
}

bool RdmaStream::drain() {
  if (!drained()) progress();
  if (write_socket() && drained()) return true;
  if (arrived() == consumed_) require(lost_);
  return false;
}

uint64_t RdmaStream::undelivered() {
  uint64_t staged = staged_until_ > acknowledged_ ? sent_ - acknowledged_ : 0;
  return std::max(staged, socket_.unsent.size() + socket_.stream->undelivered());
}

void RdmaStream::on_signal() {
  session_->rails().take_events();
  progress();
}

std::optional<uint32_t> RdmaStream::prepare_to_sleep(Wants wants) {
  session_->rails().arm();
  progress();
  if (wants.input && arrived() > consumed_) return std::nullopt;
  require(lost_);
  bool flushed = write_socket();
  if (wants.output && (send_blocked_ ? !room().empty() : flushed && drained())) return std::nullopt;
  std::optional<uint32_t> events = socket_.stream->prepare_to_sleep({true, !flushed});
  if (!events) return std::nullopt;
  if (*events != socket_events_)
    watch(socket_.stream->fd(), EPOLL_CTL_MOD, socket_events_ = *events);
  return EPOLLIN;
}

void RdmaStream::tidy() {
  session_->tidy();
  socket_.stream->tidy();
}

struct Rdma final : StreamType {
  Rdma()
      : StreamType({.name = "rdma", .bit = 5, .priority = 25, .automatic = false},
                   Reach::kUpgrade) {}

  bool keeps_base() const override { return true; }
  std::unique_ptr<Stream> upgrade(const Upgrade& upgrade) const override {
    return std::make_unique<RdmaStream>(*this, upgrade);
  }
};

const bool added = add_transport(new Rdma());

}  // namespace
}  // namespace ferry::rdma
