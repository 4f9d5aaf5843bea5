#include "messaging/stripes.hpp"

#include "messaging/channel.hpp"
#include "messaging/stripe_connection.hpp"

namespace ferry {

constexpr size_t kMaxStripes = 8;
constexpr uint64_t kMinStripePieceBytes = 512 * KiB;
constexpr uint64_t kMaxStripePieceBytes = 4 * MiB;
// The listener may have been closed, so connecting is not tried again for every message.
constexpr Duration kReconnectTime = std::chrono::seconds(10);

std::vector<std::shared_ptr<StripeConnection>> Stripes::connections() {
  std::lock_guard lock(mutex_);
  return connections_;
}

void Stripes::add(std::shared_ptr<StripeConnection> connection) {
  std::unique_lock lock(mutex_);
  if (closed_ || connections_.size() == kMaxStripes) return;
  connections_.push_back(connection);
  lock.unlock();
  connection->open();
}

void Stripes::adopt(Wire wire) {
  add(std::make_shared<StripeConnection>(std::move(wire), network_, shared_from_this(),
                                         std::nullopt));
}

void Stripes::note_offer(uint64_t nbytes) {
  if (nbytes < bulk_bytes_ || !target_) return;
  std::unique_lock lock(mutex_);
  if (!connections_.empty() || (last_connect_ && now() - *last_connect_ < kReconnectTime)) return;
  last_connect_ = now();
  lock.unlock();
  attempt([this] {
    for (size_t i = 0; i < network_.reactors.size(); ++i)
      add(std::make_shared<StripeConnection>(target_->connect(), network_, shared_from_this(),
                                             target_));
  });
}

void Stripes::publish(uint64_t offer, const std::shared_ptr<Send>& send) {
  if (send->nbytes() < bulk_bytes_) return;
  note_offer(send->nbytes());
  std::lock_guard lock(mutex_);
  offers_[offer] = send;
}

std::shared_ptr<Send> Stripes::find(uint64_t offer) {
  std::lock_guard lock(mutex_);
  auto found = offers_.find(offer);
  return found == offers_.end() ? nullptr : found->second.lock();
}

bool Stripes::fetch(Fetch fetch) {
  std::lock_guard lock(mutex_);
  if (fetch.nbytes < bulk_bytes_ ||
      std::ranges::count_if(connections_, &Connection::established) < 2)
    return false;
  fetches_.push_back(std::make_shared<Fetch>(std::move(fetch)));
  for (const auto& connection : connections_) connection->notify();
  return true;
}

std::optional<Stripes::Piece> Stripes::next_piece() {
  std::lock_guard lock(mutex_);
  if (fetches_.empty()) return std::nullopt;
  std::shared_ptr<Fetch> fetch = std::move(fetches_.front());
  fetches_.pop_front();
  uint64_t limit = std::clamp(fetch->nbytes / 8, kMinStripePieceBytes, kMaxStripePieceBytes);
  Extent extent{fetch->requested, std::min(limit, fetch->nbytes - fetch->requested)};
  ++fetch->in_flight;
  if ((fetch->requested += extent.length) < fetch->nbytes) fetches_.push_back(fetch);
  return Piece{fetch, extent};
}

void Stripes::end_piece(const Piece& piece, uint64_t landed, Status status) {
  Fetch& fetch = *piece.fetch;
  std::unique_lock lock(mutex_);
  if (landed > 0) fetch.receive->note_touched(piece.extent.offset + landed);
  if (!status.ok() && fetch.outcome.ok()) {
    fetch.outcome = std::move(status);
    std::erase(fetches_, piece.fetch);
  }
  if (--fetch.in_flight > 0 || (fetch.outcome.ok() && fetch.requested < fetch.nbytes)) return;
  lock.unlock();
  fetch.on_end(fetch.outcome);
}

void Stripes::note_progress() {
  if (auto channel = channel_.lock()) channel->note_progress();
}

void Stripes::log_loss() {
  if (auto channel = channel_.lock())
    log(Level::kInfo,
        "the channel to " + channel->peer().name + " goes without a further connection");
}

void Stripes::forget(StripeConnection& connection) {
  std::unique_lock lock(mutex_);
  std::erase_if(connections_, [&](const auto& each) { return each.get() == &connection; });
  if (std::ranges::any_of(connections_, &Connection::established)) return;
  lock.unlock();
  while (std::optional<Piece> piece = next_piece())
    end_piece(*piece, 0, {Code::kPeerLost, "the further connections have ended"});
}

void Stripes::tidy() {
  for (const auto& connection : connections()) connection->tidy();
  std::lock_guard lock(mutex_);
  std::erase_if(offers_, [](const auto& entry) { return entry.second.expired(); });
}

void Stripes::close(const Status& why) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  for (const auto& connection : connections()) connection->close(why);
}

}  // namespace ferry
