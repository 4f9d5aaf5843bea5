#include "transport/ring_stream.hpp"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "wire/codec.hpp"

namespace ferry {
namespace {

constexpr uint64_t kHeaderBytes = 4 * KiB;
constexpr uint64_t kRingBytes = 512 * KiB;
constexpr uint64_t kSharedBytes = kHeaderBytes + 2 * kRingBytes;
// Published this often, so that the two sides copy at the same time.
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

}  // namespace

struct RingStream::Ring {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;
  alignas(64) std::atomic<uint32_t> reader_sleeping;
  std::atomic<uint32_t> writer_sleeping;
  OfferCounters offers;
};

struct RingStream::Header {
  Ring rings[2];
  alignas(64) std::atomic<uint64_t> wanted_pull;
};

Descriptor RingStream::make_rings() { return make_memfd("tensorferry-ring", kSharedBytes); }

RingStream::RingStream(Descriptor socket)
    : Stream(std::move(socket)), side_(kClient), peer_(local_peer_of(fd())) {}

RingStream::RingStream(Descriptor socket, const Descriptor& memfd)
    : Stream(std::move(socket)), side_(kOwner), peer_(local_peer_of(fd())) {
  attach(memfd);
  if (!send_descriptor(memfd)) throw connection_error(errno);
}

void RingStream::attach(const Descriptor& memfd) {
  if (!memfd) throw Error(Code::kUnavailable, "the ring did not arrive (raise `ulimit -n`)");
  shared_ = std::make_shared<Mapping>(Mapping::of(memfd, kSharedBytes, Mapping::kReadWrite));
}

RingStream::Header& RingStream::header() const {
  return *reinterpret_cast<Header*>(shared_->data());
}

RingStream::Ring& RingStream::ring_from(Side writer) const { return header().rings[writer]; }

std::byte* RingStream::bytes_from(Side writer) const {
  return shared_->data() + kHeaderBytes + writer * kRingBytes;
}

std::shared_ptr<std::atomic<uint64_t>> RingStream::wanted_pull() const {
  return {shared_, &header().wanted_pull};
}

std::shared_ptr<OfferCounters> RingStream::own_offers() const {
  return {shared_, &ring_from(side_).offers};
}

std::shared_ptr<OfferCounters> RingStream::peer_offers() const {
  return {shared_, &ring_from(other()).offers};
}

void RingStream::tidy() {
  bool idle = std::exchange(sent_at_tidy_, sent_) == sent_;
  if (!idle || sent_ - sent_at_trim_ <= kIdleBytes || ring_from(side_).read.load() != sent_) return;
  madvise(bytes_from(side_), kRingBytes, MADV_REMOVE);
  sent_at_trim_ = sent_;
}

uint64_t RingStream::readable() const {
  uint64_t filled = shared_ ? ring_from(other()).written.load() - received_ : 0;
  if (filled > kRingBytes) throw_malformed("the ring's position is impossible");
  return filled;
}

uint64_t RingStream::writable() const {
  uint64_t filled = shared_ ? sent_ - ring_from(side_).read.load() : kRingBytes;
  if (filled > kRingBytes) throw_malformed("the ring's position is impossible");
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
  // Stored before the positions are read, as the peer stores a position before it reads these.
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
      Descriptor::Nursery nursery;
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
        descriptors_.push_back(nursery.adopt(passed));
      } else if (note.message.msg_flags & MSG_CTRUNC) {
        descriptors_.emplace_back();
      }
    }
    if (!shared_ && !descriptors_.empty()) attach(take_descriptor());
    if (descriptors_.size() > (peer_.same_user ? kMaxQueuedDescriptors : 0)) {
      throw_malformed("it sent descriptors unasked");
    }
  }
}

bool RingStream::peer_is_connected() {
  pollfd socket{fd(), POLLRDHUP, 0};
  return poll(&socket, 1, 0) <= 0;
}

bool RingStream::send_descriptor(const Descriptor& descriptor) {
  Note note;
  cmsghdr* control = CMSG_FIRSTHDR(&note.message);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  int passed = descriptor.get();
  std::memcpy(CMSG_DATA(control), &passed, sizeof passed);
  return sendmsg(fd(), &note.message, MSG_NOSIGNAL) == 1;
}

Descriptor RingStream::take_descriptor() {
  if (descriptors_.empty()) on_signal();
  if (descriptors_.empty()) throw_malformed("a descriptor is missing");
  Descriptor first = std::move(descriptors_.front());
  descriptors_.pop_front();
  return first;
}

}  // namespace ferry
