#include "rma/peer.hpp"

#include "rma/remote.hpp"

namespace ferry {
// A firewall may have forgotten the connection, which the kernel would take minutes to give up.
constexpr Duration kBlackHoleTime = std::chrono::seconds(20);

Peer::Peer(std::shared_ptr<Context> context, Target target)
    : context_(std::move(context)), target_(std::move(target)) {}

void Peer::count(PeerSeries::Kind kind, Transport transport, Code outcome, uint64_t nbytes,
                 Duration latency) {
  Series& series = series_.of(kind, transport);
  if (outcome != Code::kOk) return series.count_error(outcome);
  series.count(1, nbytes);
  if (latency != Duration{}) series.time(latency);
  if (kind != PeerSeries::kRead || transport == this->transport() || !local()) return;
  SharedWords::Reads& reads = owner_.own_words->reads[transport->bit];
  reads.count.fetch_add(1, std::memory_order_relaxed);
  reads.nbytes.fetch_add(nbytes, std::memory_order_relaxed);
}

std::vector<std::shared_ptr<ClientConnection>> Peer::connections() {
  std::lock_guard lock(mutex_);
  return connections_;
}

std::shared_ptr<Fabric> Peer::fabric() {
  if (target_.stream->reach != StreamType::Reach::kUpgrade) return nullptr;
  std::lock_guard lock(mutex_);
  return fabric_;
}

size_t Peer::connection_count() { return connections().size(); }

void Peer::close(const Status& why) {
  std::shared_ptr<Peer> keep = shared_from_this();
  std::unique_lock lock(mutex_);
  if (closed()) return;
  why_closed_ = why;
  closed_.store(true, std::memory_order_release);
  auto connections = std::exchange(connections_, {});
  auto watched = std::exchange(watched_, {});
  Queue queues[] = {std::exchange(small_, {}), std::exchange(bulk_, {}),
                    std::exchange(writes_, {})};
  auto lost = std::exchange(lost_, {});
  auto fabric = std::exchange(fabric_, nullptr);
  recount();
  lock.unlock();
  if (ready_ && (why.code == Code::kPeerLost || why.code == Code::kOwnerGone) && !watched.empty())
    log(Level::kWarning, "lost the peer " + target_.name + ": " + why.cause);
  for (const auto& [_, op] : watched) op->finish(why);
  for (const auto& connection : connections) connection->close(why);
  release_closed_regions();
}

void Peer::attach(Remote& remote) {
  std::lock_guard lock(remotes_mutex_);
  remotes_.insert(&remote);
}

void Peer::detach(Remote& remote) {
  std::lock_guard lock(remotes_mutex_);
  if (remotes_.erase(&remote) > 0) last_used_ = now();
}

std::optional<Instant> Peer::idle_since() {
  std::scoped_lock locks(remotes_mutex_, mutex_);
  return remotes_.empty() && watched_.empty() ? std::optional(last_used_.load()) : std::nullopt;
}

std::vector<std::shared_ptr<Operation>> Peer::background_writes() {
  std::vector<std::shared_ptr<Operation>> writes;
  std::lock_guard lock(mutex_);
  for (const auto& [_, op] : watched_) {
    if (op->report()) writes.push_back(op);
  }
  return writes;
}

void Peer::release_closed_regions() {
  {
    std::lock_guard lock(remotes_mutex_);
    for (Remote* remote : remotes_) remote->tidy();
  }
  std::vector<std::shared_ptr<const CopySource>> stale;  // Freed after the lock is released.
  std::lock_guard lock(mutex_);
  std::erase_if(device_imports_, [&](const auto& entry) {
    if (!closed() && owner_.table->check(entry.second.slot, entry.first).ok()) return false;
    stale.push_back(entry.second.memory);
    return true;
  });
}

std::shared_ptr<const CopySource> Peer::import(uint64_t region_id, const Listing& listing) {
  if (!listing.on_device) return owner_.memory->import(listing.memory, {});
  // Memory that has been registered again may not open under its new handle beside its old one.
  release_closed_regions();
  std::shared_ptr<const CopySource> source = owner_.memory->import(listing.memory, {});
  std::lock_guard lock(mutex_);
  if (closed()) throw Error(why_closed_);
  device_imports_.try_emplace(region_id, listing.slot, source);
  return source;
}

Peer::Turn Peer::take_write_turn(bool waits) {
  std::lock_guard lock(mutex_);
  if (last_write_turn_ && last_write_turn_->done()) last_write_turn_.reset();
  if (!waits && !last_write_turn_) return {};
  auto own = std::make_shared<Operation>();
  return {std::exchange(last_write_turn_, own), own};
}

bool Peer::watch(const std::shared_ptr<RemoteOp>& op) {
  std::unique_lock lock(mutex_);
  if (closed()) {
    lock.unlock();
    op->finish(why_closed_);
    return false;
  }
  // Checked under the lock, since an operation that has settled would never be unwatched.
  if (op->closed()) return false;
  last_used_ = op->since_ = now();
  watched_.try_emplace(op.get(), op);
  return true;
}

void Peer::unwatch(RemoteOp& op) {
  decltype(watched_)::node_type dropped;
  std::lock_guard lock(mutex_);
  dropped = watched_.extract(&op);
  if (op.in_flight_ == 0) op.lands_until_ = {};
}

void Peer::submit(const std::shared_ptr<RemoteOp>& op, RemoteOp::Route route, Start start) {
  if (!watch(op)) return;
  std::unique_lock lock(mutex_);
  if (closed()) return;
  op->route_ = route;
  op->queued_ = true;
  (route.write ? writes_ : route.bulk ? bulk_ : small_).push_back(op);
  recount();
  if (route.bulk || start == Start::kByReactor) {
    notify_connections(*op, nullptr);
    bool first_bulk = route.bulk && !std::exchange(bulk_tried_, true);
    lock.unlock();
    if (first_bulk) add_connections(context_->reactors.size());
  } else if (start == Start::kNow) {
    std::shared_ptr<ClientConnection> connection = connections_.front();
    lock.unlock();
    connection->take_turn();
  }
}

void Peer::resubmit(const std::shared_ptr<RemoteOp>& op, RemoteOp::Route route) {
  std::lock_guard lock(mutex_);
  if (closed()) return;
  op->route_ = route;
  op->queued_ = true;
  writes_.push_front(op);
  recount();
}

void Peer::progress(RemoteOp& op, Instant deadline) {
  std::unique_lock lock(mutex_);
  if (closed() || op.route_.bulk) return;
  std::shared_ptr<ClientConnection> connection = connections_.front();
  lock.unlock();
  ProgressGuard guard(*connection, &op);
  ProgressGuard::poll({&guard, 1}, deadline);
}

void Peer::recount() { queued_ = small_.size() + bulk_.size() + writes_.size() + lost_.size(); }

bool Peer::suits(const ClientConnection& connection, const RemoteOp& op) const {
  return op.route_.bulk ? connection.bulk() || !bulk_ready_ : !connection.bulk();
}

// Writes land in the order in which they were started, the failed ones too: a write waits until
// the earlier ones have been answered, unless they are ahead of it on the same connection.
bool Peer::may_write(const ClientConnection& connection, const RemoteOp& op) const {
  if (writes_in_flight_ == op.in_flight_) return true;
  return !connection.bulk() && !op.route_.alone && unordered_in_flight_ == 0;
}

void Peer::notify_connections(const RemoteOp& op, const ClientConnection* except) {
  for (const auto& connection : connections_) {
    if (connection.get() != except && suits(*connection, op)) connection->notify();
  }
}

bool Peer::pick_from(Queue& queue, const ClientConnection& connection, InFlightRequest& sent) {
  bool ordered = &queue == &writes_;
  size_t before = queue.size();
  while (!queue.empty() && queue.front()->closed()) queue.pop_front();
  bool picked = !queue.empty() && suits(connection, *queue.front()) &&
                (!ordered || may_write(connection, *queue.front())) &&
                (!has_several_paths() || !queue.front()->route_.bulk || takes_pieces(connection));
  if (picked) {
    RemoteOp& op = *(sent.op = queue.front());
    op.queued_ = op.next(sent, connection.bulk());
    ++op.in_flight_;
    writes_in_flight_ += ordered;
    sent.bulk = connection.bulk();
    // A pull may be refused and done again.
    sent.unordered = ordered && (sent.bulk || sent.request.op == Op::kPull);
    unordered_in_flight_ += sent.unordered;
    if (!ordered || !op.queued_) queue.pop_front();
    if (!ordered && op.queued_) queue.push_back(sent.op);
  }
  if (ordered && !queue.empty() && queue.size() != before)
    notify_connections(*queue.front(), &connection);
  return picked;
}

bool Peer::pick(const ClientConnection& connection, InFlightRequest& sent) {
  if (!has_queued()) return false;
  std::lock_guard lock(mutex_);
  if (has_several_paths() && (connection.bulk() || !bulk_ready_))
    sent.most_bytes = connection.pace().piece_bytes();
  Queue* queues[] = {&small_, &bulk_, &writes_};
  bool picked = pick_again(connection, sent);
  for (size_t tried = 0; tried < std::size(queues) && !picked; ++tried) {
    picked = pick_from(*queues[turn_++ % std::size(queues)], connection, sent);
  }
  if (picked && sent.writes()) set_expiry(sent);
  recount();
  return picked;
}

// A write times out only once all that it has sent has expired, so no byte of it lands afterwards.
void Peer::set_expiry(InFlightRequest& write) {
  RemoteOp& op = *write.op;
  write.expires = write.since = now();
  if (op.closed()) return;
  op.lands_until_ = std::max(op.lands_until_, write.since + op.lifetime_);
  // The rest of the lifetime is for a copy that the owner has just begun.
  write.expires += op.lifetime_ - op.lifetime_ / 8;
}

void Peer::retry(std::deque<InFlightRequest> expired) {
  std::lock_guard lock(mutex_);
  if (closed()) return;
  for (const InFlightRequest& write : expired) {
    Duration& lifetime = write.op->lifetime_;
    if (lifetime != Duration{}) lifetime = std::max(lifetime, 2 * (now() - write.since));
  }
  take_back(expired, std::nullopt);
}

bool Peer::retire(const InFlightRequest& sent, const ClientConnection* connection) {
  std::lock_guard lock(mutex_);
  if (sent.writes()) {
    --writes_in_flight_;
    unordered_in_flight_ -= sent.unordered;
    if (!writes_.empty() && writes_.front() != sent.op)
      notify_connections(*writes_.front(), connection);
  }
  RemoteOp& op = *sent.op;
  return --op.in_flight_ == 0 && !op.queued_;
}

// The stall clock is per `Peer`: an operation is not stalled while those ahead of it move.
Instant Peer::quiet_since() const {
  Instant latest = other_progress_;
  std::optional<Instant> longest_wait;
  for (const auto& connection : connections_) {
    // `waiting` is read before the time, since a connection stores its time first.
    bool waiting = connection->waiting();
    Instant time = connection->last_progress();
    latest = std::max(latest, time);
    if (waiting) longest_wait = std::min(longest_wait.value_or(time), time);
  }
  return longest_wait.value_or(latest);
}

void Peer::expire_stalled() {
  for (const auto& connection : connections()) connection->note_delivery();
  std::vector<std::pair<std::shared_ptr<RemoteOp>, Status>> stalled;
  std::unique_lock lock(mutex_);
  if (watched_.empty()) return;
  Instant time = now(), quiet = quiet_since();
  std::string dead_fabric = fabric_ ? fabric_->why_down() : "";
  for (const auto& [_, op] : watched_) {
    Duration waited = time - std::max(op->since_, quiet);
    Status status = check_timeout(op->timeout_, waited,
                                  dead_fabric.empty() ? op->why_stalled() : dead_fabric.c_str());
    if (status.ok() || time < op->lands_until_) continue;
    op->lifetime_ = {};  // A connection may take another request of it before it has finished.
    stalled.emplace_back(op, std::move(status));
  }
  bool awaits_owner = std::ranges::any_of(
      connections_, [](const auto& connection) { return connection->waiting(); });
  bool hopeless = !local() && ready_ && stalled.size() == watched_.size() && awaits_owner &&
                  time - quiet > kBlackHoleTime;
  lock.unlock();
  for (const auto& [op, why] : stalled) op->finish(why);
  if (hopeless) close({Code::kPeerLost, "the connection went silent"});
}

void Peer::tidy() {
  for (const auto& connection : connections()) connection->tidy();
  release_closed_regions();
  std::lock_guard lock(mutex_);
  // No connection takes cancelled operations off the queues while the owner is frozen.
  for (Queue* queue : {&small_, &bulk_, &writes_}) {
    if (std::erase_if(*queue, [](const auto& op) { return op->closed(); }) > 0 && !queue->empty()) {
      notify_connections(*queue->front(), nullptr);
    }
  }
  recount();
}

}  // namespace ferry
