#include "messaging/outbound.hpp"

namespace ferry {
namespace {

constexpr uint64_t kChunkBytes = 4 * MiB;
// Below this, the ring's second copy costs less than listing a run.
constexpr uint64_t kMinPullRunBytes = 512;
// Withdrawn offers free their room at once, so they could pile up before a frozen peer.
constexpr size_t kMaxBacklog = 2 * kEagerWindow;

}  // namespace

void Outbound::announce() {
  while (!waiting_.empty() && line_.outbox.size() < kMaxBacklog) {
    std::shared_ptr<Send> send = waiting_.front();
    Gate::Pin pin(send.get());
    if (pin && !try_eager(*send) && !try_offer(send)) return;
    waiting_.pop_front();
  }
}

bool Outbound::try_eager(Send& send) {
  uint64_t charge = kMessageCharge + send.note().size() + send.nbytes();
  if (send.nbytes() > kMaxEagerBytes || charge > eager_room_) return false;
  size_t start = line_.outbox.size();
  Label label = send.terms().label;
  Status queued = attempt([&] {
    line_.queue({.kind = ChannelFrame::kEager,
                 .space = label.space,
                 .form = send.form(),
                 .tag = label.tag,
                 .nbytes = send.nbytes()},
                send.note());
    append_bytes(line_.outbox, send.terms().layout, send.nbytes());
  });
  if (send.finish(std::move(queued)) && send.outcome().ok()) {
    eager_room_ -= charge;
    line_.owes = true;
  } else {
    line_.outbox.resize(start);
  }
  return true;
}

bool Outbound::try_offer(const std::shared_ptr<Send>& send) {
  uint64_t least = kMessageCharge + sizeof(uint64_t) + send->note().size();
  if (least > offer_room_) return false;
  std::vector<SourceRun> runs = list_runs(send->terms().layout);
  bool from_device = !runs.empty() && send->terms().layout.on_device();
  std::string body;
  Encoder(body).put_list<SourceRun>(runs);
  if (from_device) Encoder(body).put_list<char>(send->export_devices());
  if (body.size() - sizeof(uint64_t) > offer_room_ - least) {
    from_device = false;
    body.assign(sizeof(uint64_t), 0);
  }
  body += send->note();

  uint64_t id = ++last_offer_, charge = kMessageCharge + body.size();
  offers_.emplace(id, Offer{send, charge, send->since()});
  offer_room_ -= charge;
  send->note_offer(id, line_.trusted_ring ? line_.trusted_ring->own_offers() : nullptr);
  Label label = send->terms().label;
  line_.queue({.kind = ChannelFrame::kOffer,
               .flags = from_device ? ChannelFrame::kFromDevice : uint8_t{0},
               .space = label.space,
               .form = send->form(),
               .id = id,
               .tag = label.tag,
               .nbytes = send->nbytes()},
              body);
  return true;
}

// Empty if the peer cannot pull it, or had better not.
std::vector<SourceRun> Outbound::list_runs(const Layout& layout) {
  uint64_t nbytes = layout.nbytes();
  if (!line_.trusted_ring || nbytes <= kMaxEagerBytes || layout.fine()) return {};
  std::vector<std::shared_ptr<Segment>> segments;
  bool mapped = line_.transports.has(Transport::kMapped);
  if (layout.on_device() && !(mapped && layout.all_on_device())) return {};
  mapped &= !layout.on_device();
  for (size_t i = 0; mapped && i < layout.size(); ++i) {
    auto [low, high] = layout[i].reach();
    segments.push_back(Segment::holding(low, high));
    mapped = segments.back() && share(segments.back());
  }
  if (!mapped && !layout.on_device() && !line_.transports.has(Transport::kCma)) return {};

  std::vector<SourceRun> runs;
  Extent whole{0, nbytes};
  Cursor cursor(layout, {&whole, 1});
  for (uint64_t left = nbytes; left > 0; left -= runs.back().length) {
    if (runs.size() >= std::min<uint64_t>(kMaxOfferRuns, nbytes / kMinPullRunBytes)) return {};
    iovec run = cursor.take_run(left);
    const Segment* segment = mapped ? segments[cursor.span_index()].get() : nullptr;
    runs.push_back(segment ? SourceRun{segment->id(), segment->offset_of(run.iov_base), run.iov_len}
                           : SourceRun{0, reinterpret_cast<uintptr_t>(run.iov_base), run.iov_len});
  }
  return runs;
}

bool Outbound::share(const std::shared_ptr<Segment>& segment) {
  if (shared_.contains(segment->id())) return true;
  if (!line_.trusted_ring->send_descriptor(segment->memfd())) return false;
  shared_[segment->id()] = segment;
  line_.queue({.kind = ChannelFrame::kSegment, .id = segment->id(), .nbytes = segment->nbytes()});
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
  // Even if the peer is done with it, because the peer counts these.
  line_.queue(frame);
}

void Outbound::hear(const ChannelFrame& frame) {
  if (frame.kind == ChannelFrame::kCredit) {
    if (frame.nbytes > kEagerWindow - eager_room_) throw_malformed("it gave too much credit");
    eager_room_ += frame.nbytes;
    return;
  }
  auto found = offers_.find(frame.id);
  if (found == offers_.end()) return;  // It has been withdrawn.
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
    if (streams_.size() > 2 * kOfferWindow / kMessageCharge) throw_malformed("it fetches no end");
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

void Outbound::expire(const Watch& watch, Instant time) {
  auto judge = [&](Send& send, bool matched, Instant since) {
    auto stage = matched ? Watch::Stage::kMoving : Watch::Stage::kAwaitingReceive;
    if (Status why = watch.verdict(send, stage, since, time); !why.ok()) send.finish(why);
  };
  for (auto& [_, offer] : offers_) {
    // The copy of a withdrawn message has no channel, and no caller to time out.
    if (offer.send->channel()) judge(*offer.send, offer.matched, offer.since);
  }
  for (const auto& send : waiting_) judge(*send, false, send->since());
}

void Outbound::tidy() {
  std::erase_if(waiting_, [](const auto& send) { return send->closed(); });
  std::erase_if(shared_, [](const auto& entry) { return entry.second.expired(); });
  if (offers_.empty()) offers_ = decltype(offers_)();
}

void Outbound::fail_all(const Status& why) {
  streams_.clear();
  for (auto& [_, offer] : std::exchange(offers_, {})) offer.send->finish(why);
  for (const auto& send : std::exchange(waiting_, {})) send->finish(why);
}

}  // namespace ferry
