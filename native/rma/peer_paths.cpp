// How a `Peer` gets its connections, and goes on when the path of some of them fails.

#include "rma/peer.hpp"

namespace ferry {
namespace {

constexpr Duration kRedialTime = std::chrono::seconds(1);
// An idle `Peer` leaves the paths that are down alone.
constexpr Duration kBusyTime = std::chrono::seconds(10);

// Any other request can be sent twice.
bool changes_owner(const InFlightRequest& sent) {
  return sent.writes() || sent.request.op == Op::kNotify;
}

void drop_front(std::vector<Extent>& extents, uint64_t nbytes) {
  for (Extent& each : extents) {
    uint64_t dropped = std::min(nbytes, each.length);
    each = {each.offset + dropped, each.length - dropped};
    nbytes -= dropped;
  }
  std::erase_if(extents, [](const Extent& each) { return each.length == 0; });
}

void skip_landed(InFlightRequest& write, uint64_t nbytes) {
  std::vector<Extent> in_region;
  Decoder(write.body).get_rest(in_region);
  drop_front(in_region, nbytes);
  drop_front(write.extents, nbytes);
  Encoder(write.body = {}).put_rest<Extent>(in_region);
  write.request.argument = write.nbytes -= nbytes;
}

}  // namespace

// Every path is tried at once, and the first to answer carries the small requests.
std::shared_ptr<Peer> Peer::connect(std::shared_ptr<Context> context, Target target) {
  auto peer = std::make_shared<Peer>(std::move(context), std::move(target));
  Status failure;
  std::vector<std::shared_ptr<ClientConnection>> candidates;
  for (size_t path = 0; path <= peer->target_.others.size(); ++path) {
    Status dialled = attempt([&] {
      if (auto connection = peer->dial(path, false)) candidates.push_back(std::move(connection));
    });
    if (failure.ok()) failure = std::move(dialled);
  }
  if (candidates.empty()) require(failure);
  peer->connections_ = candidates;
  for (const auto& connection : candidates) connection->open();
  return candidates.empty() ? nullptr : peer;
}

std::shared_ptr<ClientConnection> Peer::dial(size_t path, bool bulk) {
  Target target = bulk ? further_ : target_;
  if (path > 0) target.endpoint = target.others[path - 1];
  std::unique_ptr<Stream> stream = target.connect();
  if (!stream) return nullptr;
  return std::make_shared<ClientConnection>(std::move(stream), shared_from_this(),
                                            std::move(target), bulk, path);
}

void Peer::add_connections(size_t per_path) {
  std::vector<std::shared_ptr<ClientConnection>> known = connections();
  for (size_t round = 0; round < per_path; ++round) {
    for (size_t path = 0; path <= target_.others.size(); ++path) {
      auto on_path = [&](const auto& each) { return each->bulk() && each->path() == path; };
      if (static_cast<size_t>(std::ranges::count_if(known, on_path)) > round) continue;
      attempt([&] {
        std::shared_ptr<ClientConnection> connection = dial(path, true);
        {
          std::lock_guard lock(mutex_);
          last_dial_ = now();
          if (closed()) return;
          connections_.push_back(connection);
        }
        connection->open();
      });
    }
  }
}

void Peer::on_ready(ClientConnection& connection, Handshake& handshake) {
  std::lock_guard lock(mutex_);
  answered_paths_ |= 1u << connection.path();
  refusal_ = {};
  if (connection.bulk()) {
    bulk_ready_ = true;
    return;
  }
  auto found =
      std::ranges::find(connections_, &connection, &std::shared_ptr<ClientConnection>::get);
  if (ready_ || found == connections_.end())
    throw Error(Code::kCancelled, "another path has answered first");
  std::iter_swap(connections_.begin(), found);
  const Welcome& welcome = handshake.welcome();
  further_ = target_;
  further_.hello.credential = Credential::kLink;
  further_.hello.credential_id = welcome.link_id;
  further_.secret = handshake.keys().link_secret();
  owner_.id = welcome.owner;
  owner_.encrypted = handshake.encrypted();
  owner_.memory = connection.peer_memory();
  fabric_ = connection.fabric();
  if (SameHost* local = connection.same_host()) {
    owner_.own_words = local->own_words();
    if (welcome.trusted) attempt([&] { owner_.table.emplace(local->take_descriptor().value()); });
  }
  ready_ = true;
}

void Peer::mend_paths() {
  std::vector<std::shared_ptr<ClientConnection>> all = connections(), silent;
  bool any_works = false;
  for (const auto& connection : all) {
    connection->check_path();
    if (connection->path_state() == PathState::kSilent) silent.push_back(connection);
    any_works |= connection->established() && connection->path_state() == PathState::kAnswers;
  }
  std::unique_lock lock(mutex_);
  Status refusal = refusal_;
  bool ready = ready_, bulk = bulk_tried_;
  bool dials = ready && (bulk || !silent.empty()) && now() - last_dial_ > kRedialTime &&
               (!watched_.empty() || now() - last_used_.load() < kBusyTime);
  if (dials) last_dial_ = now();
  // Nothing else tells a connection that has sat out that it no longer lags.
  if (has_queued()) notify_all();
  lock.unlock();
  if (ready && !any_works && !silent.empty() && !refusal.ok()) return close(refusal);
  // With no other path to go on over, the operations' own timeouts decide.
  for (const auto& connection : silent) {
    if (any_works || (!connection->established() && (ready || !refusal.ok())))
      connection->close({Code::kPeerLost, "the owner's host does not answer"});
  }
  if (dials) add_connections(bulk ? context_->reactors.size() : 1);
}

void Peer::lose(ClientConnection& connection, const Status& why, uint64_t connection_id,
                std::deque<InFlightRequest> unanswered) {
  std::unique_lock lock(mutex_);
  if (closed()) return;
  auto is_lost = [&](const auto& each) { return each.get() == &connection; };
  bool was_first = is_lost(connections_.front());
  if (!ready_) {
    // A path that gives no answer tells least about the owner.
    if (refusal_.ok() || refusal_.code == Code::kPeerLost) refusal_ = why;
    if (connections_.size() > 1) return void(std::erase_if(connections_, is_lost));
    Status failure = refusal_;
    lock.unlock();
    return close(failure);
  }
  if (!was_first && !(connection.bulk() && connection.established())) {
    // An address that has never answered may lead to some other host.
    if (why.code == Code::kOwnerGone && answered_paths_ >> connection.path() & 1) refusal_ = why;
    return void(std::erase_if(connections_, is_lost));
  }

  auto fitness = [&](const auto& each) {
    bool serves =
        each->established() && !is_lost(each) && (each->bulk() || each == connections_.front());
    return std::tuple(serves, each->path_state() == PathState::kAnswers,
                      each->path() != connection.path());
  };
  auto heir = std::ranges::max_element(connections_, {}, fitness);
  if (why.code != Code::kPeerLost || !has_several_paths() || !std::get<0>(fitness(*heir))) {
    lock.unlock();
    return close(why);
  }
  if (was_first) {
    std::iter_swap(connections_.begin(), heir);
    connections_.front()->promote();
    fabric_ = connections_.front()->fabric();
  }
  std::erase_if(connections_, is_lost);
  bulk_ready_ = std::ranges::any_of(
      connections_, [](const auto& each) { return each->bulk() && each->established(); });
  take_back(unanswered, connection_id);
  lock.unlock();

  const Endpoint& path =
      connection.path() ? target_.others[connection.path() - 1] : target_.endpoint;
  log(Level::kWarning, "lost a connection to " + target_.name + " at " + path.ip +
                           ", and went on without it: " + why.cause);
  auto fence = std::make_shared<Call>(shared_from_this(), kForever,
                                      Request{.op = Op::kFence, .argument = connection_id});
  fence->when_done([self = shared_from_this(), fence = fence.get(), connection_id] {
    Status fenced = attempt([&] {
      require(fence->outcome());
      self->after_fence(connection_id, Decoder(fence->response().body).get<Served>());
    });
    if (!fenced.ok()) self->close({Code::kPeerLost, "changing paths failed: " + fenced.cause});
  });
  submit(fence, {}, Start::kByReactor);
}

void Peer::take_back(std::deque<InFlightRequest>& requests,
                     std::optional<uint64_t> lost_connection) {
  for (auto sent = requests.rbegin(); sent != requests.rend(); ++sent) {
    // Later writes wait until this one has been answered.
    if (sent->writes() && !std::exchange(sent->unordered, true)) ++unordered_in_flight_;
    std::optional<uint64_t> fence = changes_owner(*sent) ? lost_connection : std::nullopt;
    lost_.push_front({std::move(*sent), fence});
  }
  fences_ += lost_connection.has_value();
  recount();
  notify_all();
}

// The owner has closed the connection, so nothing of it lands late, and says what has landed, so
// nothing lands twice.
void Peer::after_fence(uint64_t connection_id, const Served& served) {
  std::vector<InFlightRequest> answered;
  {
    std::lock_guard lock(mutex_);
    for (auto& [sent, fenced_connection] : lost_) {
      if (fenced_connection != connection_id) continue;
      if (served.succeeded(sent.number)) {
        answered.push_back(std::exchange(sent, {}));
      } else if (sent.number == served.answered && sent.request.op == Op::kWrite) {
        skip_landed(sent, std::min(served.landed_bytes, sent.nbytes));
      }
    }
    std::erase_if(lost_, [](const Lost& each) { return !each.sent.op; });
    --fences_;
    recount();
    notify_all();
  }
  for (const InFlightRequest& sent : answered) {
    Response success;
    sent.op->on_response(success);
    if (retire(sent, nullptr)) sent.op->on_last_response();
  }
}

// A connection that lags sits out, and tries one piece now and then. The first connection only
// bridges the time until the others are there, and may be on a slow path.
bool Peer::takes_pieces(const ClientConnection& connection) const {
  if (!connection.bulk()) return connection.requests_in_flight() < 3;
  double best = 0;
  for (const auto& each : connections_) {
    if (each->bulk()) best = std::max(best, each->pace().rate());
  }
  return !connection.pace().lags(best) ||
         !(connection.pace().is_fresh() || connection.requests_in_flight() > 0);
}

bool Peer::pick_again(const ClientConnection& connection, InFlightRequest& sent) {
  auto found = std::ranges::find_if(lost_, [&](const Lost& each) {
    return !(each.fenced_connection && fences_ > 0) && (each.sent.bulk || !connection.bulk());
  });
  if (found == lost_.end()) return false;
  sent = std::move(found->sent);
  lost_.erase(found);
  return true;
}

void Peer::notify_all() {
  for (const auto& connection : connections_) connection->notify();
}

}  // namespace ferry
