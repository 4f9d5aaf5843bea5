#include "streams/rdma/reader.hpp"

#include <bit>

#include "base/log.hpp"
#include "device/copy.hpp"
#include "device/driver.hpp"

namespace ferry::rdma {
namespace {

// Below this, a copy out of the bounce buffer costs less than registering the destination.
constexpr uint64_t kMinDirectBytes = 256 * KiB;
constexpr uint64_t kMinBytesPerRegistration = 64 * KiB;
constexpr uint64_t kMaxPieceBytes = 8 * MiB;
constexpr size_t kMaxPieceBlocks = 4096;
constexpr int kBounceUnits = 64;
constexpr int kMaxUnitsPerPiece = 16;

// The rest of a piece, of which the first bytes have landed.
Plan rest_of(const Piece& piece, uint64_t landed) {
  Plan rest;
  for (size_t i = 0; i < piece.from.size(); ++i) {
    uint64_t skipped = std::min(landed, piece.from[i].length);
    landed -= skipped;
    rest.add({piece.from[i].offset + skipped, piece.to[i].offset + skipped,
              piece.from[i].length - skipped});
  }
  return rest;
}

// Calls `visit` with the span, the address and the offset in the source of each run of a piece.
template <class Visit>
void for_each_run(const Layout& to, const Piece& piece, Visit&& visit) {
  Cursor cursor(to, piece.to);
  for (Extent from : piece.from) {
    while (from.length > 0) {
      Cursor::Stretch stretch = cursor.stretch();
      iovec run = cursor.take_run(std::min(from.length, stretch.length));
      visit(*stretch.span, reinterpret_cast<uintptr_t>(run.iov_base),
            Extent{from.offset, run.iov_len});
      from = {from.offset + run.iov_len, from.length - run.iov_len};
    }
  }
}

void add_read(Batch& batch, uint64_t to, uint32_t key, const Descriptor& source, Extent from,
              size_t port) {
  for (uint64_t done = 0, step; done < from.length; done += step) {
    Descriptor::Place place = source.locate(from.offset + done, port);
    step = std::min(place.nbytes, from.length - done);
    batch.add(to + done, key, place.address, place.key, step);
  }
}

}  // namespace

struct Reader::Read final : Gate::Borrower {
  void give_back() override {
    for (const auto& batch : direct) rails->withdraw(*batch);
  }
  bool has_pieces() const { return outcome.ok() && !(again.empty() && params.plan->exhausted()); }
  void fail(Status why) {
    if (outcome.ok()) outcome = std::move(why);
  }

  std::shared_ptr<Rails> rails;
  std::shared_ptr<Source> source;
  FabricImport::Read params;
  bool slow = false;
  bool bounces = false;
  std::optional<Rails::Preference> preference;
  std::deque<Plan> again;
  std::vector<std::shared_ptr<Batch>> direct;  // Changed only under a pin.
  size_t in_flight = 0;
  bool waiting = true;
  Status outcome;
};

Reader::Reader(std::shared_ptr<Rails> rails, std::vector<std::shared_ptr<Domain>> domains,
               Buffer bounce, Workers& workers, std::string peer_name)
    : rails_(std::move(rails)),
      workers_(workers),
      peer_name_(std::move(peer_name)),
      domains_(std::move(domains)),
      bounce_(std::move(bounce)) {
  for (const auto& domain : domains_) ports_.push_back(domain->port());
}

void Reader::start(std::shared_ptr<Source> source, FabricImport::Read params) {
  auto read = std::make_shared<Read>();
  const Layout& to = *params.to;
  read->slow = params.plan->nbytes() >= kMinDirectBytes || to.on_device();
  read->bounces = !read->slow || to.has_short_runs();
  read->rails = rails_;
  read->source = std::move(source);
  read->params = std::move(params);
  {
    std::lock_guard lock(mutex_);
    arrived_.push_back(read);
    ++reads_;
    slow_reads_ += read->slow;
  }
  resume();
}

void Reader::resume() {
  {
    std::lock_guard lock(mutex_);
    due_ = true;
    if ((reads_ == 0 && !tidy_due_) || std::exchange(running_, true)) return;
  }
  run(false);
}

void Reader::tidy() {
  {
    std::lock_guard lock(mutex_);
    tidy_due_ = keeps_held_ || closed_;
  }
  resume();
}

void Reader::close() {
  {
    std::lock_guard lock(landing_mutex_);
    closed_ = true;
  }
  tidy();
}

// Small reads of host memory advance on whichever thread notices them, and all else on a worker.
void Reader::run(bool on_worker) {
  std::shared_ptr<Reader> self = shared_from_this();
  std::unique_lock lock(mutex_);
  while (due_) {
    if (!on_worker && (slow_reads_ > 0 || (tidy_due_ && keeps_held_))) {
      lock.unlock();
      return workers_.run([self] { self->run(true); });
    }
    due_ = false;
    bool tidies = std::exchange(tidy_due_, false);
    std::ranges::move(std::exchange(arrived_, {}), std::back_inserter(waiting_));
    lock.unlock();
    bool closed = closed_;
    advance();
    if (tidies)
      std::erase_if(held_, [&](auto& each) { return closed || each.first.first->closed(); });
    if (closed) {
      domains_.clear();
      ports_.clear();
      bounce_ = {};
    }
    lock.lock();
    keeps_held_ = !held_.empty();
  }
  running_ = false;
}

void Reader::advance() {
  std::vector<std::shared_ptr<Read>> ended;
  auto end_if_idle = [&](const std::shared_ptr<Read>& read) {
    if (read->in_flight == 0 && !read->waiting) ended.push_back(read);
  };
  std::erase_if(flights_, [&](Flight& flight) {
    Read& read = *flight.read;
    bool pending = flight.batch->state == Batch::kPending;
    uint64_t landed = flight.batch->landed_bytes;
    if (std::exchange(flight.reported_bytes, landed) != landed) read.params.on_progress();
    if (pending) return false;
    read.fail(attempt([&] { land(flight); }));
    free_units_ |= flight.bounce_units;
    --read.in_flight;
    if (read.has_pieces() && !std::exchange(read.waiting, true)) waiting_.push_front(flight.read);
    end_if_idle(flight.read);
    return true;
  });

  std::string down = waiting_.empty() ? "" : rails_->why_down();
  // The reads take turns until each has been passed over, or so many that the rails must be full.
  for (size_t blocked = 0; blocked < std::min<size_t>(waiting_.size(), kBounceUnits);) {
    std::shared_ptr<Read> read = std::move(waiting_.front());
    waiting_.pop_front();
    bool launched = true;
    if (!down.empty()) read->fail({Code::kPathRefused, down});
    if (read->has_pieces()) read->fail(attempt([&] { launched = launch(read); }));
    blocked = launched ? 0 : blocked + 1;
    if ((read->waiting = read->has_pieces())) waiting_.push_back(read);
    end_if_idle(read);
  }

  for (const auto& read : ended) {
    {
      std::lock_guard lock(mutex_);
      --reads_;
      slow_reads_ -= read->slow;
    }
    // The callback may hold what the params point to.
    FabricImport::Read params = std::exchange(read->params, {});
    attempt([&] { params.on_end(read->outcome); });
  }
}

bool Reader::launch(const std::shared_ptr<Read>& read) {
  Gate::Pin pin(read->params.gate);
  if (!pin) throw Error(Code::kCancelled, "the destination was withdrawn");
  read->params.expiry.check();
  if (read->source->revoked) throw Error(Code::kPathRefused, "the peer has revoked its key");
  const Layout& to = *read->params.to;
  if (!read->preference) {
    read->preference = {.theirs = read->source->descriptor.nearest};
    // A large read into host memory gains more from every link than from the nearest.
    if (to.on_device() || !read->slow) read->preference->ours = nearest_ports(ports_, to.device());
  }
  std::optional<Rails::Choice> rail = rails_->choose(*read->preference);
  if (!rail || (read->bounces && free_units_ == 0)) return false;

  Flight flight{read};
  Plan& plan = read->again.empty() ? *read->params.plan : read->again.front();
  plan.next_chunk(flight.piece, read->bounces ? bounce_room() : direct_room(*read),
                  kMaxPieceBlocks);
  if (!read->again.empty() && plan.exhausted()) read->again.pop_front();

  if (read->bounces) {
    aim_at_bounce(flight, *rail);
  } else if (Status aimed = attempt([&] { aim_at_destination(flight, *rail); }); !aimed.ok()) {
    read->again.push_front(rest_of(flight.piece, 0));
    // Under a small limit, the pieces in flight will free what the next one needs.
    bool waits = aimed.code == Code::kPathRefused && read->in_flight > 0;
    read->bounces = !waits;
    if (!waits && aimed.code == Code::kPathRefused && !std::exchange(told_of_staging_, true))
      log(Level::kWarning, "RDMA reads from " + peer_name_ + " are staged here: " + aimed.cause);
    return !waits;
  } else {
    if (read->direct.empty()) read->params.gate->lend_to(read);
    std::erase_if(read->direct, [](const auto& each) { return each->state != Batch::kPending; });
    read->direct.push_back(flight.batch);
  }
  flights_.push_back(std::move(flight));
  ++read->in_flight;
  rails_->post(rail->rail, flights_.back().batch);
  return true;
}

// The keys of a destination stay with us, so they may cover the gaps between its blocks.
void Reader::aim_at_destination(Flight& flight, const Rails::Choice& rail) {
  struct Hull {
    Range range;
    uint64_t wanted = 0;
    uint32_t key = 0;
  };
  const Read& read = *flight.read;
  std::map<const Span*, Hull> hulls;
  for_each_run(*read.params.to, flight.piece, [&](const Span& span, uint64_t at, Extent from) {
    Hull& hull = hulls.try_emplace(&span, Range{at, at, span.device, span.raw}).first->second;
    hull.range.low = std::min(hull.range.low, at);
    hull.range.high = std::max(hull.range.high, at + from.length);
    hull.wanted += from.length;
  });
  size_t allowed = flight.piece.nbytes / kMinBytesPerRegistration + 2;
  for (auto& [_, hull] : hulls) {
    std::shared_ptr<Registration> registration = registration_of_held(hull.range, rail.ours);
    if (!registration) {
      bool sparse =
          hull.range.device.kind == Device::kHost && hull.range.nbytes() / 4 > hull.wanted;
      if (sparse || allowed-- == 0) throw Error(Code::kUnavailable, "a copy is faster");
      registration = std::make_shared<Registration>(domains_[rail.ours], hull.range, hull.range.low,
                                                    Registration::kPortWrites);
    }
    hull.key = registration->local_key();
    flight.registrations.push_back(std::move(registration));
  }
  flight.batch->direct = true;
  for_each_run(*read.params.to, flight.piece, [&](const Span& span, uint64_t at, Extent from) {
    add_read(*flight.batch, at, hulls.at(&span).key, read.source->descriptor, from, rail.theirs);
  });
}

// Memory that a region holds is registered once, for as long as the region is open.
std::shared_ptr<Registration> Reader::registration_of_held(const Range& range, size_t port) {
  auto held = RegisteredMemory::range_holding(reinterpret_cast<void*>(range.low), range.nbytes());
  Gate::Pin pin(held.get());
  if (!pin || held->nbytes > registration_budget() / 4) return nullptr;
  auto [known, is_new] = held_.try_emplace({held, port});
  auto low = reinterpret_cast<uintptr_t>(held->base);
  if (is_new) {
    attempt([&] {
      known->second = std::make_shared<Registration>(
          domains_[port], Range{low, low + held->nbytes, held->device, range.raw}, low,
          Registration::kPortWrites);
    });
  }
  return known->second;
}

uint64_t Reader::direct_room(const Read& read) const {
  uint64_t share = read.params.plan->nbytes() / (2 * ports_.size());
  return std::clamp(std::min(share, registration_budget() / 4), kMinDirectBytes, kMaxPieceBytes);
}

uint64_t Reader::bounce_room() const {
  int units = std::countr_one(free_units_ >> std::countr_zero(free_units_));
  return std::min(units, kMaxUnitsPerPiece) * (bounce_.bytes.size() / kBounceUnits);
}

std::byte* Reader::bounce_of(const Flight& flight) const {
  return &bounce_
              .bytes[std::countr_zero(flight.bounce_units) * (bounce_.bytes.size() / kBounceUnits)];
}

void Reader::aim_at_bounce(Flight& flight, const Rails::Choice& rail) {
  uint64_t units = (flight.piece.nbytes - 1) / (bounce_.bytes.size() / kBounceUnits) + 1;
  flight.bounce_units = ((1ull << units) - 1) << std::countr_zero(free_units_);
  auto at = reinterpret_cast<uintptr_t>(bounce_of(flight));
  for (Extent from : flight.piece.from) {
    add_read(*flight.batch, at, bounce_.keys[rail.ours], flight.read->source->descriptor, from,
             rail.theirs);
    at += from.length;
  }
  free_units_ &= ~flight.bounce_units;
}

void Reader::land(Flight& flight) {
  Read& read = *flight.read;
  const Batch& batch = *flight.batch;
  if (batch.state == Batch::kRefused) read.source->revoked = true;
  if (batch.state != Batch::kLanded)
    return read.again.push_back(
        rest_of(flight.piece, batch.direct ? batch.landed_bytes.load() : 0));
  const Layout& to = *read.params.to;
  Gate::Pin pin(read.params.gate);
  if (!pin) throw Error(Code::kCancelled, "the destination was withdrawn");
  if (batch.direct) {
    if (to.on_device()) OnDevice(to.device())->flush_rdma_writes();
    return;
  }
  std::lock_guard lock(landing_mutex_);
  if (closed_) throw Error(Code::kPathRefused, "the connection has ended");
  read.params.expiry.check();
  Cursor cursor(to, flight.piece.to);
  scatter(cursor, bounce_of(flight), flight.piece.nbytes);
}

}  // namespace ferry::rdma
