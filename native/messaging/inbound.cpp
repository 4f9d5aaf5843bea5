#include "messaging/inbound.hpp"

#include "engine/pull.hpp"
#include "memory/parallel_copy.hpp"
#include "messaging/channel.hpp"

namespace ferry {
namespace {

// The thread that polls copies this much itself, which is sooner done than handed to the workers.
constexpr uint64_t kPullBytesPerTurn = 4 * MiB;
constexpr uint64_t kMaxAbsorbedBytes = 256 * MiB;

struct PullJob {
  std::unique_ptr<DeviceImport> devices;
  PullSource source;
  Plan plan;
  Operation ended;
};

}  // namespace

std::string Inbound::try_cma(const Opening& theirs) {
  Token seen{};
  Status status = attempt([&] {
    SourceRun run{0, theirs.probe, sizeof seen};
    PullSource source = process_source(*line_.trusted_ring, {&run, 1});
    SpanCursor here(Span::contiguous(&seen, sizeof seen));
    Cursor there(source.layout, source.ranges);
    copy(here.cursor, there, sizeof seen, line_.trusted_ring->peer().pid, Stores::kCached);
  });
  may_use_cma_ = status.ok() && seen == theirs.token;
  return may_use_cma_  ? ""
         : status.ok() ? "the peer's pid is another process's here"
                       : status.cause;
}

// If it fails, the messages in that segment come through the ring.
void Inbound::map_segment(const ChannelFrame& frame) {
  if (!line_.trusted_ring) throw_malformed("it offered memory that cannot be mapped");
  Descriptor memfd = line_.trusted_ring->take_descriptor();
  attempt([&] { imports_.add(frame.id, frame.nbytes, memfd); });
}

void Inbound::add_offer(std::shared_ptr<Message> message, uint64_t body_bytes) {
  uint64_t id = message->offer, charge = kMessageCharge + body_bytes;
  if (charge > offer_room_) throw_malformed("it offered more than the window holds");
  if (id == 0 || !offers_.emplace(id, Offer{std::move(message), charge}).second) {
    throw_malformed("an offer has no number of its own");
  }
  offer_room_ -= charge;
}

void Inbound::withdrawn(uint64_t id, bool copied) {
  ++withdrawals_;
  auto offer = offers_.find(id);
  if (offer == offers_.end()) return;
  std::shared_ptr<Message> message = offer->second.message;
  auto fetch = fetches_.find(id);
  if (copied && fetch != fetches_.end() && !fetch->second.absorbing &&
      fetch->second.receive->touched() > 0) {
    message->runs.clear();
    // A pull notices the withdrawal, and then turns to the stream by itself.
    if (!fetch->second.pulling) stream(fetch->second);
    return;
  }
  offer_room_ += offer->second.charge;
  offers_.erase(offer);
  if (copied) line_.queue({.kind = ChannelFrame::kDone, .id = id});
  channel_.mailbox_for(message->label)->withdraw(*message);
  // A pull may still be writing, so its receive waits for `pull_ended`.
  if (auto ended = fetches_.extract(id); ended && !ended.mapped().pulling) {
    ended.mapped().receive->match_again();
  }
}

void Inbound::fetch(const std::shared_ptr<Message>& message,
                    const std::shared_ptr<Receive>& receive) {
  if (!offers_.contains(message->offer)) return receive->match_again();
  begin({message, receive, ++last_fetch_, now()});
}

void Inbound::absorb(const std::shared_ptr<Message>& message) {
  uint64_t charge = kMessageCharge + message->note.size() + message->nbytes;
  if (message->nbytes <= kMaxEagerBytes || message->nbytes > kMaxAbsorbedBytes ||
      absorbed_ + charge > kMaxAbsorbedBytes ||
      !channel_.mailbox_for(message->label)->holds(*message)) {
    return;
  }
  std::shared_ptr<Message> held;
  if (!attempt([&] { held = message->with_room(); }).ok()) return;
  absorbed_ += held->charge = charge;
  auto nowhere = std::make_shared<Mailbox>();
  nowhere->close({Code::kCancelled, "the message was withdrawn"});
  auto receive = std::make_shared<Receive>(nullptr, nowhere, Post::Terms{{}, held->layout()},
                                           Receive::Mode::kFill);
  receive->when_done([held] {});
  begin({.message = message,
         .receive = receive,
         .number = ++last_fetch_,
         .since = now(),
         .absorbing = held});
}

void Inbound::begin(Fetch fresh) {
  Fetch& fetch = fetches_[fresh.message->offer];
  if (fetch.absorbing) fetch.receive->finish({Code::kCancelled, "a receive has come"});
  fetch = std::move(fresh);
  const auto& runs = fetch.message->runs;
  // A receiver on the host is not made to start a device's driver.
  bool pulls = line_.trusted_ring && !runs.empty() &&
               (fetch.message->device_export.empty() ? runs.front().segment != 0 || may_use_cma_
                                                     : fetch.receive->terms().layout.on_device());
  pulls ? pull(fetch) : stream(fetch);
}

void Inbound::stream(Fetch& fetch) {
  streaming_ = true;
  fetch.number = ++last_fetch_;
  line_.queue({.kind = ChannelFrame::kFetch,
               .id = fetch.message->offer,
               .tag = fetch.number,
               .nbytes = fetch.landed});
}

void Inbound::pull(Fetch& fetch) {
  std::shared_ptr<Message> message = fetch.message;
  std::shared_ptr<Receive> receive = fetch.receive;
  bool from_device = !message->device_export.empty();
  bool mapped = from_device || message->runs.front().segment != 0;
  std::shared_ptr<OfferCounters> counters = line_.trusted_ring->peer_offers();
  counters->highest_pulled = std::max(counters->highest_pulled.load(), message->offer);
  // A sender counts a withdrawal before it reuses the memory. The count does not say of which
  // message, so any withdrawal that we have yet to read of ends the pull.
  auto check_source = [counters, known = withdrawals_] {
    std::atomic_thread_fence(std::memory_order_acquire);
    return counters->withdrawn == known ? Status{} : Status{Code::kStale, "withdrawn"};
  };
  if (!check_source().ok()) return stream(fetch);
  auto job = std::make_shared<PullJob>();
  Status listed = attempt([&] {
    if (from_device)
      job->devices = device_imports_.open(message->device_export, receive->terms().layout.device());
    job->source = from_device ? device_source(*job->devices, message->runs)
                  : mapped    ? mapped_source(imports_, message->runs)
                              : process_source(*line_.trusted_ring, message->runs);
  });
  if (!listed.ok()) return stream(fetch);
  Extent whole{0, message->nbytes};
  if (!attempt([&] { job->plan = job->source.plan_into({&whole, 1}); }).ok())
    throw_malformed("an offer does not add up");

  bool attended = pulled_in_turn_ + message->nbytes <= kPullBytesPerTurn;
  auto channel = channel_.self();
  auto copy = std::make_shared<ParallelCopy>(
      ParallelCopy::Terms{.to = &receive->terms().layout,
                          .from = &job->source.layout,
                          .source = mapped ? kHere : line_.trusted_ring->peer().pid,
                          .plan = &job->plan,
                          .stores = ParallelCopy::stores_for(message->nbytes),
                          .gate = receive.get(),
                          .check_source =
                              [channel, check_source] {
                                channel->note_progress();
                                return check_source();
                              },
                          .on_end =
                              [=, number = fetch.number](Status outcome) {
                                job->devices.reset();  // Before the sender may free the memory.
                                if (attended) return void(job->ended.finish(std::move(outcome)));
                                channel->pull_ended(message->offer, number, receive,
                                                    std::move(outcome));
                              },
                          .source_gate = from_device ? job->devices->gate() : nullptr},
      context_.workers);
  fetch.pulling = true;
  receive->note_touched(message->nbytes);
  streaming_ = false;
  if (!attended) {
    line_.queue({.kind = ChannelFrame::kPulling, .id = message->offer});
    return copy->start();
  }
  pulled_in_turn_ += message->nbytes;
  copy->start_attended();
  copy->attend(job->ended, now() + kForever);
  job->ended.wait();
  pull_ended(message->offer, fetch.number, *receive, job->ended.outcome());
}

void Inbound::pull_ended(uint64_t id, uint64_t number, Receive& receive, const Status& outcome) {
  Fetch* fetch = find(id, number);
  if (fetch == nullptr) return receive.match_again();
  fetch->pulling = false;
  if (receive.closed()) return;
  // The pid of a sender that has died can be another process's.
  if (outcome.ok() && line_.trusted_ring->peer_is_connected()) return complete(*fetch);
  if (outcome.code == Code::kPathRefused && fetch->message->device_export.empty()) {
    may_use_cma_ = false;
    lost_cma_ = true;
  }
  // The stream shows whose fault it was, if it was anyone's.
  stream(*fetch);
}

Inbound::Fetch* Inbound::find(uint64_t id, uint64_t number) {
  auto found = fetches_.find(id);
  return found != fetches_.end() && found->second.number == number ? &found->second : nullptr;
}

void Inbound::pause(uint64_t id, const Receive& receive) {
  auto found = fetches_.find(id);
  if (found == fetches_.end() || found->second.receive.get() != &receive) return;
  fetches_.erase(found);
  line_.queue({.kind = ChannelFrame::kPause, .id = id});
}

std::shared_ptr<Receive> Inbound::place_chunk(const ChannelFrame& frame, Extent& extent) {
  Fetch* fetch = find(frame.id, frame.tag);
  if (fetch == nullptr) return nullptr;
  if (fetch->pulling || frame.nbytes > fetch->message->nbytes - fetch->landed) {
    throw_malformed("it sent more than it had offered");
  }
  extent = {fetch->landed, frame.nbytes};
  return fetch->receive;
}

void Inbound::chunk_read(const ChannelFrame& frame, uint64_t missing) {
  Fetch* fetch = find(frame.id, frame.tag);
  if (fetch == nullptr) return;
  fetch->landed += frame.nbytes - missing;
  fetch->receive->note_touched(fetch->landed);
  if (fetch->landed == fetch->message->nbytes) complete(*fetch);
}

void Inbound::complete(Fetch& fetch) {
  uint64_t id = fetch.message->offer;
  if (fetch.absorbing) {
    fetch.receive->finish({});
    bool kept =
        channel_.mailbox_for(fetch.message->label)->replace(*fetch.message, fetch.absorbing);
    return kept ? retire(id) : pause(id, *fetch.receive);
  }
  Completed& completed = completed_.emplace_back(fetch.receive);
  if (completed.pin && completed.receive->finish({}) && completed.receive->outcome().ok())
    retire(id);
}

void Inbound::retire(uint64_t id) {
  // Only one that absorbs a message which a receive has dropped can still be running.
  if (auto fetch = fetches_.extract(id))
    fetch.mapped().receive->finish({Code::kCancelled, "the message was dropped"});
  auto offer = offers_.extract(id);
  if (!offer) return;
  offer_room_ += offer.mapped().charge;
  line_.queue({.kind = ChannelFrame::kDone, .id = id});
  line_.owes = true;
}

void Inbound::expire(const Watch& watch, Instant time) {
  for (auto& [_, fetch] : fetches_) {
    Status why = watch.verdict(*fetch.receive, Watch::Stage::kMoving, fetch.since, time);
    if (!why.ok()) fetch.receive->finish(std::move(why));
  }
}

void Inbound::tidy() {
  imports_.sweep();
  device_imports_.age();
  if (!offers_.empty()) return;
  offers_ = decltype(offers_)();
  fetches_ = decltype(fetches_)();
}

// Offers that nothing has matched stay in the mailbox, so that the receive which is meant for one
// fails and does not get the message behind it.
void Inbound::fail_all(const Status& why) {
  for (auto& [_, fetch] : std::exchange(fetches_, {})) {
    fetch.message->gone = true;
    fetch.receive->finish(why);
  }
  offers_.clear();
  imports_.clear();
  device_imports_.clear();
}

}  // namespace ferry
