#include "streams/rdma/session.hpp"

#include <sys/mman.h>

#include <bit>

namespace ferry::rdma {
namespace {

constexpr uint64_t kRingBytes = 1 * MiB;
// Under the usual limit of 8 MiB, this leaves room for about ten connections on one port.
constexpr uint64_t kSmallRingBytes = 128 * KiB;
constexpr uint64_t kAmpleLockedBytes = 1024 * MiB;
constexpr uint64_t kProbeBytes = 8;
// A registration costs about as much as copying this.
constexpr uint64_t kMinWindowBytes = 128 * KiB;
constexpr size_t kFewWindows = 16;
// Addresses keep their place in the largest huge page, so that a port can map whole ones.
constexpr uint64_t kAddressUnit = 1024 * MiB;
constexpr Duration kPollTime = std::chrono::microseconds(200);

// It has the stream's name and bit, and tells the reads that need no stream from those that do.
constexpr TransportInfo kOneSided{.name = "rdma", .bit = 5, .priority = 30, .automatic = false};

// A key covers no byte but the layout's, so each gap starts a new window.
std::vector<Range> ranges_of(const Layout& layout) {
  std::vector<Range> ranges;
  size_t most = std::clamp<size_t>(layout.nbytes() / kMinWindowBytes, kFewWindows, kMaxWindows);
  Extent whole{0, layout.nbytes()};
  Cursor cursor(layout, {&whole, 1});
  for (uint64_t left = whole.length; left > 0;) {
    Cursor::Stretch stretch = cursor.stretch();
    const Span& span = *stretch.span;
    iovec run = cursor.take_run(stretch.length);
    auto low = reinterpret_cast<uintptr_t>(run.iov_base);
    left -= run.iov_len;
    // Two arrays on a device may be two allocations, which no registration spans.
    if (!ranges.empty() && ranges.back().high == low && ranges.back().device == span.device &&
        !span.on_device() && !span.raw && !ranges.back().raw) {
      ranges.back().high += run.iov_len;
    } else if (ranges.size() < most) {
      ranges.push_back({low, low + run.iov_len, span.device, span.raw});
    } else {
      throw Error(Code::kPathRefused, "the memory is in too many small pieces to register");
    }
  }
  return ranges;
}

class Opened final : public FabricImport {
 public:
  Opened(std::shared_ptr<Reader> reader, Descriptor descriptor)
      : reader_(std::move(reader)), source_(new Source{std::move(descriptor)}) {}

  uint64_t nbytes() const override { return source_->descriptor.nbytes(); }
  void start(Read read) override { reader_->start(source_, std::move(read)); }

 private:
  const std::shared_ptr<Reader> reader_;
  const std::shared_ptr<Source> source_;
};

}  // namespace

class Session::Keys final : public Export {
 public:
  std::string descriptor() override { return encoded; }
  // The lock makes a second caller wait until the keys are gone.
  void revoke() override {
    std::lock_guard lock(mutex_);
    registrations.clear();
  }

  std::string encoded;
  std::list<Registration> registrations;

 private:
  std::mutex mutex_;
};

Session::Session(Network& network, Role role, std::string peer_name)
    : network_(network),
      role_(role),
      peer_name_(std::move(peer_name)),
      rails_(std::make_shared<Rails>(network.settings.fabric_traffic_class)),
      next_address_(kAddressUnit) {
  for (Port& port : require_ports(network.settings.fabric_devices))
    domains_.push_back(std::make_shared<Domain>(std::move(port), *network.metrics));
  ours_.id = random_token();
  ours_.ring_bytes =
      verbs::locked_memory_limit() < kAmpleLockedBytes ? kSmallRingBytes : kRingBytes;
  ours_.ring_address = next_address_.fetch_add(kAddressUnit);
  outgoing_ = make_buffer(ours_.ring_bytes, Registration::kPeerReads, ours_.ring_address);
  bounce_ = make_buffer(ours_.ring_bytes + kProbeBytes, Registration::kPortWrites, 0);
}

// With no `address`, the ports know the buffer by its own.
Buffer Session::make_buffer(uint64_t nbytes, Registration::Access access, uint64_t address) {
  struct Memory {
    Mapping mapping;
    std::list<Registration> registrations;
  };
  auto memory = std::make_shared<Memory>(Mapping::anonymous(nbytes));
  madvise(memory->mapping.data(), memory->mapping.nbytes(), MADV_DONTFORK);
  auto low = reinterpret_cast<uintptr_t>(memory->mapping.data());
  Buffer buffer{{memory->mapping.data(), nbytes}, {}, memory};
  Status registered = attempt([&] {
    for (const auto& domain : domains_) {
      Registration& made = memory->registrations.emplace_back(
          domain, Range{low, low + nbytes}, address ? address : low, access, Registration::kOurs);
      buffer.keys.push_back(address ? made.remote_key() : made.local_key());
    }
  });
  if (!registered.ok()) throw Error(Code::kUnavailable, registered.cause);
  return buffer;
}

std::string Session::greeting() const {
  std::vector<PortAddress> ports;
  for (const auto& domain : domains_) ports.push_back(domain->port().address);
  std::string bytes;
  Encoder out(bytes);
  out.put(ours_);
  out.put_list<PortAddress>(ports);
  out.put_rest<uint32_t>(outgoing_.keys);
  return bytes;
}

void Session::hear_greeting(std::string_view bytes) {
  Decoder in(bytes);
  theirs_ = in.get<Greeting>();
  std::vector<PortAddress> ours, theirs;
  in.get_list(theirs);
  in.get_rest(their_ring_keys_);
  if (greeted() || theirs.size() > kMaxPorts || theirs.size() != their_ring_keys_.size() ||
      (theirs_.ring_bytes != kRingBytes && theirs_.ring_bytes != kSmallRingBytes))
    throw_malformed("its RDMA greeting is invalid");
  // The ends may have different limits, and the smaller ring serves both ways.
  uint64_t ring_bytes = std::min(ours_.ring_bytes, theirs_.ring_bytes);
  outgoing_.bytes = outgoing_.bytes.first(ring_bytes);
  incoming_ = make_buffer(ring_bytes, Registration::kPortWrites, 0);

  for (const auto& domain : domains_) ours.push_back(domain->port().address);
  bool client = role_ == Role::kClient;
  auto probe_lands = reinterpret_cast<uintptr_t>(&bounce_.bytes[ours_.ring_bytes]);
  std::vector<Rails::Pair> pairs;
  for (auto [here, there] : client ? pair_ports(ours, theirs) : pair_ports(theirs, ours)) {
    if (!client) std::swap(here, there);
    pairs.push_back({here,
                     there,
                     domains_[here],
                     theirs[there],
                     {probe_lands, theirs_.ring_address, bounce_.keys[here],
                      their_ring_keys_[there], kProbeBytes}});
  }
  if (pairs.empty()) {
    throw Error(
        Code::kUnavailable,
        "the two ends have no RDMA ports of one kind: InfiniBand, or RoCE with IPv4 or IPv6");
  }
  bounce_.bytes = bounce_.bytes.first(ours_.ring_bytes);
  reader_ =
      std::make_shared<Reader>(rails_, domains_, std::move(bounce_), network_.workers, peer_name_);
  rails_->start(std::move(pairs), peer_name_);
}

std::vector<int> Session::descriptors() const {
  std::vector<int> all{rails_->fd()};
  for (const auto& domain : domains_) all.push_back(domain->fd());
  return all;
}

std::shared_ptr<Batch> Session::fetch(Extent range) {
  std::optional<Rails::Choice> rail = rails_->choose({});
  if (!rail) return nullptr;
  auto batch = std::make_shared<Batch>();
  batch->add(reinterpret_cast<uintptr_t>(&incoming_.bytes[range.offset]),
             incoming_.keys[rail->ours], theirs_.ring_address + range.offset,
             their_ring_keys_[rail->theirs], range.length);
  rails_->post(rail->rail, batch);
  return batch;
}

void Session::progress() {
  if (rails_->progress() && reader_) reader_->resume();
}

void Session::poll(const Gate& end, Instant deadline) {
  for (deadline = std::min(deadline, now() + kPollTime); !end.done() && now() < deadline; relax())
    progress();
}

void Session::tidy() {
  rails_->check_clocks();
  if (reader_) reader_->tidy();
  std::lock_guard lock(mutex_);
  std::erase_if(exports_, [](const auto& each) { return each.expired(); });
}

void Session::close() {
  rails_->close();
  if (reader_) reader_->close();
  outgoing_ = incoming_ = bounce_ = {};
  std::unique_lock lock(mutex_);
  domains_.clear();
  std::erase_if(exports_, [](const auto& each) { return each.expired(); });
  auto exports = std::exchange(exports_, {});
  lock.unlock();
  if (exports.empty()) return;
  // Unpinning a large region takes long, and no queue pair is left that could use its keys.
  network_.workers.run([exports] {
    for (const auto& each : exports) {
      if (auto keys = each.lock()) keys->revoke();
    }
  });
}

Transport Session::transport() const { return &kOneSided; }

// A port gives a revoked key to later memory. With another address, a late read still fails.
uint64_t Session::address_for(const Range& range) {
  uint64_t offset = range.low % kAddressUnit;
  return next_address_.fetch_add(round_up(offset + range.nbytes(), kAddressUnit)) + offset;
}

std::shared_ptr<Session::Keys> Session::make_keys(const Layout& layout) {
  std::unique_lock lock(mutex_);
  auto domains = domains_;
  lock.unlock();
  std::shared_ptr<Keys> keys(new Keys());  // Its memory must not wait for `exports_` to be tidied.
  Descriptor descriptor{ours_.id, static_cast<PortSet>(~0)};
  for (const Range& range : ranges_of(layout)) {
    descriptor.windows.push_back({address_for(range), range.nbytes()});
    for (const auto& domain : domains) {
      descriptor.keys.push_back(keys->registrations
                                    .emplace_back(domain, range, descriptor.windows.back().address,
                                                  Registration::kPeerReads)
                                    .remote_key());
    }
  }
  if (layout.on_device()) {
    std::vector<Port> ports;
    for (const auto& domain : domains) ports.push_back(domain->port());
    descriptor.nearest = nearest_ports(ports, layout.device());
  }
  keys->encoded = descriptor.encode();
  return keys;
}

std::shared_ptr<Export> Session::export_memory(const Layout& layout) {
  std::shared_ptr<Keys> keys;
  Status made = attempt([&] { keys = make_keys(layout); });
  if (!made.ok() && !told_of_staging_.exchange(true))
    log(Level::kWarning, "bytes for " + peer_name_ + " are staged for RDMA, since " + made.cause);
  require(made);
  std::lock_guard lock(mutex_);
  if (domains_.empty()) throw Error(Code::kPathRefused, "the connection has ended");
  exports_.push_back(keys);
  return keys;
}

std::shared_ptr<FabricImport> Session::import_memory(std::string_view bytes) {
  if (Decoder(bytes).get<Token>() != theirs_.id)
    throw Error(Code::kPathRefused, "its keys are those of a connection that has ended");
  return std::make_shared<Opened>(reader_, Descriptor::decode(bytes, their_ring_keys_.size()));
}

}  // namespace ferry::rdma
