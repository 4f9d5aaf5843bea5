#include "messaging/outbound.hpp"

namespace ferry {
namespace {

constexpr uint64_t kChunkBytes = 4 * MiB;
// Withdrawn offers free their room at once, so they could pile up before a frozen peer.
constexpr size_t kMaxBacklog = 2 * kEagerWindow;

}  // namespace

// A send that waits for its stream or its keys holds up only the later ones with its tag.
void Outbound::announce() {
  std::set<MatchKey> held_up;
  for (size_t at = 0; at < waiting_.size() && state_.outbox.size() < kMaxBacklog;) {
    std::shared_ptr<Send> send = waiting_[at];
    Gate::Pin pin(send.get());
    if (pin && (held_up.contains(send->params().key) || !is_prepared(*send))) {
      held_up.insert(send->params().key);
      ++at;
    } else if (!pin || try_eager(*send) || try_offer(send)) {
      waiting_.erase(waiting_.begin() + at);
    } else {
      return;
    }
  }
}

bool Outbound::is_prepared(Send& send) {
  const std::shared_ptr<Fabric>& fabric = connection_.fabric();
  return send.ready() && (!fabric || send.nbytes() < Fabric::kMinExportedBytes ||
                          send.has_keys_for(fabric, workers_));
}

bool Outbound::try_eager(Send& send) {
  uint64_t charge = kMessageCharge + send.note().size() + send.nbytes();
  if (send.nbytes() > kMaxEagerBytes || charge > eager_room_) return false;
  size_t start = state_.outbox.size();
  MatchKey key = send.params().key;
  Status queued = attempt([&] {
    state_.queue({.kind = ChannelFrame::kEager,
                  .space = key.space,
                  .form = send.form(),
                  .tag = key.tag,
                  .nbytes = send.nbytes()},
                 send.note());
    send.append_to(state_.outbox);
  });
  if (send.finish(std::move(queued)) && send.outcome().ok()) {
    eager_room_ -= charge;
    state_.owes = true;
  } else {
    state_.outbox.resize(start);
  }
  return true;
}

bool Outbound::try_offer(const std::shared_ptr<Send>& send) {
  uint64_t least = kMessageCharge + sizeof(uint64_t) + send->note().size();
  if (least > offer_room_) return false;
  const Layout& layout = send->params().layout;
  std::optional<ExportedMemory::Offer> memory;
  if (state_.own_words && layout.nbytes() > kMaxEagerBytes &&
      ExportedMemory::pays(layout, layout.nbytes(), 1))
    memory = send->exported().offer(layout, connection_.peer_memory()->exportable());
  std::string description = memory ? ExportedMemory::describe(*memory, layout) : "";
  if (!send->keys().empty()) {
    memory = {connection_.fabric()->transport()};
    description = send->keys();
  }
  if (description.size() > offer_room_ - least) description.clear();
  if (!description.empty()) send->note_backend(memory->transport);
  uint8_t flags = layout.on_device() ? ChannelFrame::kFromDevice : 0;
  if (!description.empty() && connection_.pass_segments(memory->segments))
    flags |= ChannelFrame::kWithSegments;
  std::string body;
  Encoder(body).put_list<char>(description);
  body += send->note();

  uint64_t id = ++last_offer_, charge = kMessageCharge + body.size();
  offers_.emplace(id, Offer{send, charge, send->since()});
  offer_room_ -= charge;
  state_.stripes->publish(id, send);
  send->note_offer(id, state_.own_words, state_.peer_words);
  MatchKey key = send->params().key;
  state_.queue({.kind = ChannelFrame::kOffer,
                .flags = flags,
                .space = key.space,
                .form = send->form(),
                .id = id,
                .tag = key.tag,
                .nbytes = send->nbytes()},
               body);
  return true;
}

std::shared_ptr<Send> Outbound::retire(uint64_t id) {
  auto offer = offers_.extract(id);
  if (!offer) return nullptr;
  offer_room_ += offer.mapped().charge;
  return std::move(offer.mapped().send);
}

void Outbound::withdraw(uint64_t id, std::shared_ptr<Send> copy) {
  ChannelFrame frame{.kind = ChannelFrame::kWithdraw, .id = id};
  if (auto found = offers_.find(id); copy && found != offers_.end()) {
    found->second.send = std::move(copy);
    found->second.fetch = 0;
    frame.flags = ChannelFrame::kCopied;
  } else {
    retire(id);
  }
  // The withdrawal is sent even if the peer is done with the offer, as the peer counts them.
  state_.queue(frame);
}

void Outbound::hear(const ChannelFrame& frame) {
  if (frame.kind == ChannelFrame::kCredit) {
    if (frame.nbytes > kEagerWindow - eager_room_)
      throw_malformed("it freed more of the eager window than was in use");
    eager_room_ += frame.nbytes;
    return;
  }
  auto found = offers_.find(frame.id);
  if (found == offers_.end()) return;  // The offer has been withdrawn.
  Offer& offer = found->second;
  if (frame.kind == ChannelFrame::kDone) {
    retire(frame.id)->finish({});
  } else {
    offer.matched = frame.kind != ChannelFrame::kPause;
    offer.since = now();
    offer.fetch = frame.kind == ChannelFrame::kFetch ? frame.tag : 0;
    offer.streamed = frame.nbytes;
    if (offer.streamed > offer.send->nbytes()) throw_malformed("it fetches past a message's end");
    if (offer.fetch != 0) streams_.emplace_back(frame.id, offer.fetch);
    if (streams_.size() > 2 * kOfferWindow / kMessageCharge)
      throw_malformed("it has more fetches pending than the window has room for offers");
  }
}

std::optional<Outbound::Chunk> Outbound::next_chunk() {
  while (!streams_.empty()) {
    auto [id, fetch] = streams_.front();
    streams_.pop_front();
    auto found = offers_.find(id);
    if (found == offers_.end() || found->second.fetch != fetch) continue;
    Offer& offer = found->second;
    if (offer.send->closed()) continue;
    uint64_t nbytes = offer.send->nbytes();
    Extent extent{offer.streamed, std::min(kChunkBytes, nbytes - offer.streamed)};
    offer.streamed += extent.length;
    if (offer.streamed < nbytes) streams_.emplace_back(id, fetch);
    ChannelFrame frame{
        .kind = ChannelFrame::kChunk, .id = id, .tag = fetch, .nbytes = extent.length};
    offer.send->note_streaming();
    return Chunk{offer.send, frame, extent};
  }
  return std::nullopt;
}

void Outbound::expire(const Heartbeat& heartbeat, Instant time) {
  auto judge = [&](Send& send, bool matched, Instant since) {
    auto stage = matched ? Heartbeat::Stage::kMoving : Heartbeat::Stage::kAwaitingReceive;
    if (Status why = heartbeat.verdict(send, stage, since, time); !why.ok()) send.finish(why);
  };
  for (auto& [_, offer] : offers_) {
    // The copy of a withdrawn message has no channel, and no caller to time out.
    if (offer.send->channel()) judge(*offer.send, offer.matched, offer.since);
  }
  for (const auto& send : waiting_) {
    // The wait for a stream times itself out.
    if (send->ready()) judge(*send, false, send->since());
  }
}

void Outbound::tidy() {
  std::erase_if(waiting_, [](const auto& send) { return send->closed(); });
  if (offers_.empty()) offers_ = decltype(offers_)();
}

void Outbound::fail_all(const Status& why) {
  streams_.clear();
  for (auto& [_, offer] : std::exchange(offers_, {})) offer.send->finish(why);
  for (const auto& send : std::exchange(waiting_, {})) send->finish(why);
}

}  // namespace ferry
