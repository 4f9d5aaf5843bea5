#include "rma/link.hpp"

#include "rma/remote.hpp"

namespace ferry {
namespace {

// A firewall may have forgotten the connection, which the kernel would take minutes to give up.
constexpr Duration kBlackHoleTime = std::chrono::seconds(20);

bool writes(const Exchange& exchange) {
  return exchange.request.op == Op::kWrite || exchange.request.op == Op::kPull;
}

bool unordered(const Lane& lane, const Exchange& exchange) {
  // A pull may be refused and done again.
  return lane.bulk() || exchange.request.op == Op::kPull;
}

}  // namespace

Link::Link(std::shared_ptr<Context> context, Target target)
    : context_(std::move(context)), target_(std::move(target)) {}

std::shared_ptr<Link> Link::connect(std::shared_ptr<Context> context, Target target) {
  std::unique_ptr<Stream> stream = target.connect();
  if (!stream) return nullptr;
  auto link = std::make_shared<Link>(std::move(context), std::move(target));
  auto lane = std::make_shared<Lane>(std::move(stream), link, false);
  link->lanes_.push_back(lane);
  lane->open();
  return link;
}

void Link::add_bulk_lanes() {
  for (size_t i = 0; i < context_->reactors.size(); ++i) {
    attempt([this] {
      auto lane = std::make_shared<Lane>(target_.connect(), shared_from_this(), true);
      {
        std::lock_guard lock(mutex_);
        if (closed()) return;
        lanes_.push_back(lane);
      }
      lane->open();
    });
  }
}

void Link::on_ready(Lane& lane, const Welcome& welcome) {
  if (!lane.bulk()) {
    owner_.id = welcome.owner;
    owner_.memory = lane.peer_memory();
  }
  if (SameHost* local = lane.same_host()) {
    owner_.own_words = local->own_words();
    if (welcome.trusted) attempt([&] { owner_.table.emplace(local->take_descriptor().value()); });
  }
  std::lock_guard lock(mutex_);
  if (lane.bulk()) {
    bulk_ready_ = true;
  } else {
    ready_ = true;
  }
}

void Link::count(PeerSeries::Kind kind, Transport transport, Code outcome, uint64_t nbytes,
                 Duration latency) {
  Series& series = series_.of(kind, transport);
  if (outcome != Code::kOk) return series.count_error(outcome);
  series.count(1, nbytes);
  if (latency != Duration{}) series.time(latency);
  if (kind != PeerSeries::kRead || transport == this->transport()) return;
  SharedWords::Reads& reads = owner_.own_words->reads[transport->bit];
  reads.count.fetch_add(1, std::memory_order_relaxed);
  reads.nbytes.fetch_add(nbytes, std::memory_order_relaxed);
}

std::vector<std::shared_ptr<Lane>> Link::lanes() {
  std::lock_guard lock(mutex_);
  return lanes_;
}

size_t Link::lane_count() { return lanes().size(); }

void Link::close(const Status& why) {
  std::shared_ptr<Link> keep = shared_from_this();
  std::unique_lock lock(mutex_);
  if (closed()) return;
  why_closed_ = why;
  closed_.store(true, std::memory_order_release);
  auto lanes = std::exchange(lanes_, {});
  auto watched = std::exchange(watched_, {});
  Queue queues[] = {std::exchange(small_, {}), std::exchange(bulk_, {}),
                    std::exchange(writes_, {})};
  recount();
  lock.unlock();
  if (ready_ && (why.code == Code::kPeerLost || why.code == Code::kOwnerGone) && !watched.empty())
    log(Level::kWarning, "lost the peer " + target_.name + ": " + why.cause);
  for (const auto& [_, errand] : watched) errand->finish(why);
  for (const auto& lane : lanes) lane->close(why);
  release_closed_regions();
}

void Link::attach(Remote& remote) {
  std::lock_guard lock(remotes_mutex_);
  remotes_.insert(&remote);
}

void Link::detach(Remote& remote) {
  std::lock_guard lock(remotes_mutex_);
  if (remotes_.erase(&remote) > 0) last_used_ = now();
}

std::optional<Instant> Link::idle_since() {
  std::scoped_lock locks(remotes_mutex_, mutex_);
  return remotes_.empty() && watched_.empty() ? std::optional(last_used_.load()) : std::nullopt;
}

std::vector<std::shared_ptr<Operation>> Link::background_writes() {
  std::vector<std::shared_ptr<Operation>> writes;
  std::lock_guard lock(mutex_);
  for (const auto& [_, errand] : watched_) {
    if (errand->report()) writes.push_back(errand);
  }
  return writes;
}

void Link::release_closed_regions() {
  {
    std::lock_guard lock(remotes_mutex_);
    for (Remote* remote : remotes_) remote->tidy();
  }
  std::vector<std::shared_ptr<const CopySource>> stale;  // They outlive the lock.
  std::lock_guard lock(mutex_);
  std::erase_if(device_imports_, [&](const auto& entry) {
    if (!closed() && owner_.table->check(entry.second.slot, entry.first).ok()) return false;
    stale.push_back(entry.second.memory);
    return true;
  });
}

std::shared_ptr<const CopySource> Link::import(uint64_t region_id, const Listing& listing) {
  if (!listing.on_device) return owner_.memory->import(listing.memory, {});
  // Memory that has been registered again may not open under its new handle beside its old one.
  release_closed_regions();
  std::shared_ptr<const CopySource> source = owner_.memory->import(listing.memory, {});
  std::lock_guard lock(mutex_);
  if (closed()) throw Error(why_closed_);
  device_imports_.try_emplace(region_id, listing.slot, source);
  return source;
}

Link::Turn Link::take_write_turn(bool waits) {
  std::lock_guard lock(mutex_);
  if (last_write_turn_ && last_write_turn_->done()) last_write_turn_.reset();
  if (!waits && !last_write_turn_) return {};
  auto own = std::make_shared<Operation>();
  return {std::exchange(last_write_turn_, own), own};
}

bool Link::watch(const std::shared_ptr<Errand>& errand) {
  std::unique_lock lock(mutex_);
  if (closed()) {
    lock.unlock();
    errand->finish(why_closed_);
    return false;
  }
  // Checked under the lock, since an errand that has settled would never be unwatched.
  if (errand->closed()) return false;
  last_used_ = errand->since_ = now();
  watched_.try_emplace(errand.get(), errand);
  return true;
}

void Link::unwatch(Errand& errand) {
  decltype(watched_)::node_type dropped;
  std::lock_guard lock(mutex_);
  dropped = watched_.extract(&errand);
}

void Link::submit(const std::shared_ptr<Errand>& errand, Errand::Route route, Start start) {
  if (!watch(errand)) return;
  std::unique_lock lock(mutex_);
  if (closed()) return;
  errand->route_ = route;
  errand->queued_ = true;
  (route.write ? writes_ : route.bulk ? bulk_ : small_).push_back(errand);
  recount();
  if (route.bulk || start == Start::kByReactor) {
    notify_lanes(*errand, nullptr);
    bool first_bulk = route.bulk && !std::exchange(bulk_tried_, true);
    lock.unlock();
    if (first_bulk) add_bulk_lanes();
  } else if (start == Start::kNow) {
    std::shared_ptr<Lane> lane = lanes_.front();
    lock.unlock();
    lane->take_turn();
  }
}

void Link::resubmit(const std::shared_ptr<Errand>& errand, Errand::Route route) {
  std::lock_guard lock(mutex_);
  if (closed()) return;
  errand->route_ = route;
  errand->queued_ = true;
  writes_.push_front(errand);
  recount();
}

void Link::drive(Errand& errand, Instant deadline) {
  std::unique_lock lock(mutex_);
  if (closed() || errand.route_.bulk) return;
  std::shared_ptr<Lane> lane = lanes_.front();
  lock.unlock();
  ProgressGuard guard(*lane, &errand);
  ProgressGuard::poll({&guard, 1}, deadline);
}

void Link::recount() { queued_ = small_.size() + bulk_.size() + writes_.size(); }

bool Link::suits(const Lane& lane, const Errand& errand) const {
  return errand.route_.bulk ? lane.bulk() || !bulk_ready_ : !lane.bulk();
}

// Writes land in the order in which they were started, the failed ones too: a write waits until
// the earlier ones have been answered, unless they are ahead of it on the same connection.
bool Link::may_write(const Lane& lane, const Errand& errand) const {
  if (writes_in_flight_ == errand.in_flight_) return true;
  return !lane.bulk() && !errand.route_.alone && unordered_in_flight_ == 0;
}

void Link::notify_lanes(const Errand& errand, const Lane* except) {
  for (const auto& lane : lanes_) {
    if (lane.get() != except && suits(*lane, errand)) lane->notify();
  }
}

bool Link::pick_from(Queue& queue, const Lane& lane, Exchange& exchange) {
  bool ordered = &queue == &writes_;
  size_t before = queue.size();
  while (!queue.empty() && queue.front()->closed()) queue.pop_front();
  bool picked = !queue.empty() && suits(lane, *queue.front()) &&
                (!ordered || may_write(lane, *queue.front()));
  if (picked) {
    Errand& errand = *(exchange.errand = queue.front());
    errand.queued_ = errand.next(exchange, lane.bulk());
    ++errand.in_flight_;
    writes_in_flight_ += ordered;
    unordered_in_flight_ += ordered && unordered(lane, exchange);
    if (!ordered || !errand.queued_) queue.pop_front();
    if (!ordered && errand.queued_) queue.push_back(exchange.errand);
  }
  if (ordered && !queue.empty() && queue.size() != before) notify_lanes(*queue.front(), &lane);
  return picked;
}

bool Link::pick(const Lane& lane, Exchange& exchange) {
  if (!has_queued()) return false;
  std::lock_guard lock(mutex_);
  Queue* queues[] = {&small_, &bulk_, &writes_};
  bool picked = false;
  for (size_t tried = 0; tried < std::size(queues) && !picked; ++tried) {
    picked = pick_from(*queues[turn_++ % std::size(queues)], lane, exchange);
  }
  recount();
  return picked;
}

bool Link::retire(const Lane& lane, const Exchange& exchange) {
  std::lock_guard lock(mutex_);
  if (writes(exchange)) {
    --writes_in_flight_;
    unordered_in_flight_ -= unordered(lane, exchange);
    if (!writes_.empty() && writes_.front() != exchange.errand)
      notify_lanes(*writes_.front(), &lane);
  }
  Errand& errand = *exchange.errand;
  return --errand.in_flight_ == 0 && !errand.queued_;
}

// An errand that waits behind others is not stalled while they move, so the clock is the link's.
Instant Link::quiet_since() const {
  Instant latest = other_progress_;
  std::optional<Instant> longest_wait;
  for (const auto& lane : lanes_) {
    // Read in this order, since a lane stores its time first.
    bool waiting = lane->waiting();
    Instant time = lane->last_progress();
    latest = std::max(latest, time);
    if (waiting) longest_wait = std::min(longest_wait.value_or(time), time);
  }
  return longest_wait.value_or(latest);
}

void Link::expire_stalled() {
  for (const auto& lane : lanes()) lane->note_delivery();
  std::vector<std::pair<std::shared_ptr<Errand>, Status>> stalled;
  std::unique_lock lock(mutex_);
  if (watched_.empty()) return;
  Instant time = now(), quiet = quiet_since();
  for (const auto& [_, errand] : watched_) {
    Duration waited = time - std::max(errand->since_, quiet);
    Status status = check_timeout(errand->timeout_, waited, errand->why_stalled());
    if (!status.ok()) stalled.emplace_back(errand, std::move(status));
  }
  bool awaits_owner = std::ranges::any_of(lanes_, [](const auto& lane) { return lane->waiting(); });
  bool hopeless = !local() && ready_ && stalled.size() == watched_.size() && awaits_owner &&
                  time - quiet > kBlackHoleTime;
  lock.unlock();
  for (const auto& [errand, why] : stalled) errand->finish(why);
  if (hopeless) close({Code::kPeerLost, "the connection went silent"});
}

void Link::tidy() {
  for (const auto& lane : lanes()) lane->tidy();
  release_closed_regions();
  std::lock_guard lock(mutex_);
  // No lane takes cancelled errands off the queues while the owner is frozen.
  for (Queue* queue : {&small_, &bulk_, &writes_}) {
    if (std::erase_if(*queue, [](const auto& errand) { return errand->closed(); }) > 0 &&
        !queue->empty()) {
      notify_lanes(*queue->front(), nullptr);
    }
  }
  recount();
}

}  // namespace ferry
