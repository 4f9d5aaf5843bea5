#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <deque>

#include "base/codec.hpp"
#include "net/stream.hpp"

namespace ferry {
namespace {

constexpr uint64_t kHeaderBytes = 4 * KiB;
constexpr uint64_t kRingBytes = 512 * KiB;
constexpr uint64_t kSharedBytes = kHeaderBytes + 2 * kRingBytes;
// The position is published this often, so that the two sides copy at the same time.
constexpr uint64_t kStepBytes = 64 * KiB;
// An idle ring keeps this much of the memory that it has touched.
constexpr uint64_t kIdleBytes = 32 * KiB;
constexpr size_t kMaxQueuedDescriptors = 4096;

// What can be copied in one go at a position.
std::span<std::byte> stretch(std::byte* ring, uint64_t position, uint64_t limit) {
  uint64_t at = position % kRingBytes;
  return {ring + at, std::min(limit, kRingBytes - at)};
}

// One byte of data and room for one descriptor.
struct Note {
  Note() {
    message.msg_iov = &run;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }

  char data[64] = {};
  iovec run{data, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};
};

struct Ring {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  alignas(64) std::atomic<uint32_t> reader_sleeping;
  std::atomic<uint32_t> writer_sleeping;
};

// The arrays are indexed by the side that writes.
struct Header {
  Ring rings[2];
  SharedWords words[2];
};
static_assert(sizeof(Header) <= kHeaderBytes);

LocalPeer local_peer_of(int socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return {};
  return {peer.pid, peer.uid == geteuid()};
}

// Bytes travel through two rings in shared memory. A local socket beside them wakes a sleeper,
// carries descriptors and shows the peer's death. The peer can scribble on all that is shared, so
// nothing read from there is used as an address unchecked.
class RingStream final : public Stream, private SameHost {
 public:
  // The server passes new rings. Until they arrive, the client's stream acts as if it were full.
  RingStream(const StreamType& type, UniqueFd socket, const UniqueFd& rings = {})
      : Stream(type, std::move(socket)), side_(rings ? kServer : kClient) {
    if (!rings) return;
    attach(rings);
    if (!send_descriptor(rings)) throw connection_error(errno);
  }

  SameHost* same_host() override { return this; }
  size_t send(std::span<const iovec> runs) override;
  size_t receive(std::span<const iovec> runs, bool raw) override;
  size_t send_hint() override;
  void on_signal() override;
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;
  void tidy() override;

 private:
  enum Side { kServer, kClient };

  const LocalPeer& peer() const override { return peer_; }
  bool peer_is_connected() override;
  bool send_descriptor(const UniqueFd& descriptor) override;
  std::optional<UniqueFd> take_descriptor() override;
  std::shared_ptr<SharedWords> own_words() const override {
    return {shared_, &header().words[side_]};
  }
  std::shared_ptr<SharedWords> peer_words() const override {
    return {shared_, &header().words[other()]};
  }

  void attach(const UniqueFd& memfd);
  Header& header() const { return *reinterpret_cast<Header*>(shared_->data()); }
  Ring& ring_from(Side writer) const { return header().rings[writer]; }
  std::byte* bytes_from(Side writer) const {
    return shared_->data() + kHeaderBytes + writer * kRingBytes;
  }
  Side other() const { return side_ == kServer ? kClient : kServer; }
  uint64_t readable() const;
  uint64_t writable() const;
  void wake_if(std::atomic<uint32_t>& sleeping);

  const Side side_;
  const LocalPeer peer_ = local_peer_of(fd());
  std::shared_ptr<Mapping> shared_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  uint64_t sent_at_tidy_ = 0;
  uint64_t sent_at_trim_ = 0;
  bool hung_up_ = false;
  std::deque<UniqueFd> descriptors_;
};

void RingStream::attach(const UniqueFd& memfd) {
  if (!memfd) throw Error(Code::kUnavailable, "the ring did not arrive (raise `ulimit -n`)");
  shared_ = std::make_shared<Mapping>(Mapping::of(memfd, kSharedBytes, Mapping::kReadWrite));
}

void RingStream::tidy() {
  bool idle = std::exchange(sent_at_tidy_, sent_) == sent_;
  if (!idle || sent_ - sent_at_trim_ <= kIdleBytes || ring_from(side_).read.load() != sent_) return;
  madvise(bytes_from(side_), kRingBytes, MADV_REMOVE);
  sent_at_trim_ = sent_;
}

uint64_t RingStream::readable() const {
  uint64_t filled = shared_ ? ring_from(other()).written.load() - received_ : 0;
  if (filled > kRingBytes) throw_malformed("it stored a position outside the shared ring");
  return filled;
}

uint64_t RingStream::writable() const {
  uint64_t filled = shared_ ? sent_ - ring_from(side_).read.load() : kRingBytes;
  if (filled > kRingBytes) throw_malformed("it stored a position outside the shared ring");
  return kRingBytes - filled;
}

void RingStream::wake_if(std::atomic<uint32_t>& sleeping) {
  // A full socket needs no further byte to wake its reader.
  if (sleeping.load() && sleeping.exchange(0)) ::send(fd(), "", 1, MSG_NOSIGNAL);
}

size_t RingStream::send_hint() {
  return std::min({writable(), kStepBytes, kRingBytes - sent_ % kRingBytes});
}

size_t RingStream::send(std::span<const iovec> runs) {
  if (hung_up_ && readable() == 0) throw connection_error(0);
  uint64_t limit = std::min(writable(), kStepBytes);
  if (limit == 0) {
    if (hung_up_) throw connection_error(0);
    return 0;
  }
  size_t moved = copy_runs(runs, kIntoBuffer, stretch(bytes_from(side_), sent_, limit));
  Ring& ring = ring_from(side_);
  ring.written.store(sent_ += moved);
  wake_if(ring.reader_sleeping);
  return moved;
}

size_t RingStream::receive(std::span<const iovec> runs, bool raw) {
  uint64_t limit = std::min(readable(), kStepBytes);
  if (limit == 0) {
    if (hung_up_) throw connection_error(0);
    return 0;
  }
  size_t moved = copy_runs(runs, kOutOfBuffer, stretch(bytes_from(other()), received_, limit), raw);
  if (moved == kUnmapped) return moved;
  Ring& ring = ring_from(other());
  ring.read.store(received_ += moved);
  wake_if(ring.writer_sleeping);
  return moved;
}

std::optional<uint32_t> RingStream::prepare_to_sleep(Wants wants) {
  if (!shared_) return EPOLLIN;
  // The flags are stored before the positions are read; the peer does it the other way round.
  ring_from(other()).reader_sleeping.store(wants.input);
  ring_from(side_).writer_sleeping.store(wants.output);
  if ((wants.input && readable() > 0) || (wants.output && writable() > 0)) return std::nullopt;
  return EPOLLIN;
}

void RingStream::on_signal() {
  // Bounded, so that a peer that floods the socket cannot keep the thread.
  for (int turn = 0; turn < 64 && !hung_up_; ++turn) {
    Note note;
    note.run.iov_len = sizeof note.data - 1;
    {
      UniqueFd::ForkLock fork_lock;
      ssize_t received = recvmsg(fd(), &note.message, MSG_CMSG_CLOEXEC);
      if (received < 0 && (errno == EAGAIN || errno == EINTR)) return;
      hung_up_ = received <= 0;
      if (hung_up_) return;
      if (!shared_ && std::string_view(note.data).starts_with(bytes_of(kMagicNoDescriptors)))
        throw peer_out_of_descriptors();
      if (cmsghdr* control = CMSG_FIRSTHDR(&note.message);
          control && control->cmsg_type == SCM_RIGHTS) {
        int passed;
        std::memcpy(&passed, CMSG_DATA(control), sizeof passed);
        descriptors_.push_back(fork_lock.adopt(passed));
      } else if (note.message.msg_flags & MSG_CTRUNC) {
        descriptors_.emplace_back();
      }
    }
    if (!shared_ && !descriptors_.empty()) attach(*take_descriptor());
    if (descriptors_.size() > (peer_.same_user ? kMaxQueuedDescriptors : 0)) {
      throw_malformed("it sent descriptors unasked");
    }
  }
}

bool RingStream::peer_is_connected() {
  pollfd socket{fd(), POLLRDHUP, 0};
  return poll(&socket, 1, 0) <= 0;
}

bool RingStream::send_descriptor(const UniqueFd& descriptor) {
  Note note;
  cmsghdr* control = CMSG_FIRSTHDR(&note.message);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  int passed = descriptor.get();
  std::memcpy(CMSG_DATA(control), &passed, sizeof passed);
  return sendmsg(fd(), &note.message, MSG_NOSIGNAL) == 1;
}

std::optional<UniqueFd> RingStream::take_descriptor() {
  if (descriptors_.empty()) on_signal();
  if (descriptors_.empty()) return std::nullopt;
  UniqueFd first = std::move(descriptors_.front());
  descriptors_.pop_front();
  return first;
}

// Local peers meet on an abstract socket, which is no file and vanishes with its process.
SocketAddress local_address(const Token& id) {
  SocketAddress address;
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  char* end = stpcpy(local->sun_path + 1, "tensorferry-");
  for (uint8_t byte : id) end += std::snprintf(end, 3, "%02x", byte);
  address.length = end - reinterpret_cast<char*>(local);
  return address;
}

struct Rings final : StreamType {
  Rings() : StreamType({.name = "ring", .bit = 2, .priority = 30}, Reach::kThisHost) {}

  UniqueFd listen(const Token& id, const Endpoint&) const override {
    SocketAddress address = local_address(id);
    UniqueFd socket = socket_for(address);
    listen_on(socket, address);
    return socket;
  }

  std::unique_ptr<Stream> accept(UniqueFd& socket) const override {
    UniqueFd rings = make_memfd("tensorferry-ring", kSharedBytes);
    return std::make_unique<RingStream>(*this, std::move(socket), rings);
  }

  std::unique_ptr<Stream> connect(const Token& id, const Endpoint&) const override {
    SocketAddress address = local_address(id);
    UniqueFd socket = socket_for(address);
    if (::connect(socket.get(), address.get(), address.length) == 0)
      return std::make_unique<RingStream>(*this, std::move(socket));
    if (errno == ECONNREFUSED) return nullptr;
    throw_errno("connect to the peer's local socket");
  }
};

const bool added = add_transport(new Rings());

}  // namespace
}  // namespace ferry
