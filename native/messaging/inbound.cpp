#include "messaging/inbound.hpp"

#include "device/parallel_copy.hpp"
#include "messaging/channel.hpp"

namespace ferry {
namespace {

// The polling thread copies this much itself, which is faster than waking the workers.
constexpr uint64_t kPullBytesPerTurn = 4 * MiB;
constexpr uint64_t kMaxAbsorbedBytes = 256 * MiB;

}  // namespace

void Inbound::add_offer(std::shared_ptr<Message> message, uint64_t body_bytes) {
  uint64_t id = message->offer, charge = kMessageCharge + body_bytes;
  state_.stripes->note_offer(message->nbytes);
  if (charge > offer_room_) throw_malformed("its pending offers passed the limit of 16 MiB");
  if (id == 0 || !offers_.emplace(id, Offer{std::move(message), charge}).second) {
    throw_malformed("it gave an offer the number 0, or that of another");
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
      (fetch->second.pulling || fetch->second.receive->touched() > 0)) {
    message->memory.clear();
    // A pull notices the withdrawal, and then turns to the stream by itself.
    if (!fetch->second.pulling) stream(fetch->second);
    return;
  }
  offer_room_ += offer->second.charge;
  offers_.erase(offer);
  if (copied) state_.queue({.kind = ChannelFrame::kDone, .id = id});
  channel_.matcher_for(message->key)->withdraw(*message);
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
      !channel_.matcher_for(message->key)->holds(*message)) {
    return;
  }
  std::shared_ptr<Message> held;
  if (!attempt([&] { held = message->with_room(); }).ok()) return;
  absorbed_ += held->charge = charge;
  auto nowhere = std::make_shared<TagMatcher>();
  nowhere->close({Code::kCancelled, "the message was withdrawn"});
  auto receive = std::make_shared<Receive>(nullptr, nowhere, MessageOp::Params{{}, held->layout()},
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
  if (channel_.fabric() && !fetch.message->memory.empty()) return pull_through_fabric(fetch);
  // A receiver on the host is not made to start a device's driver.
  bool pulls = state_.own_words && !fetch.message->memory.empty() &&
               (!fetch.message->on_device || fetch.receive->params().layout.on_device());
  pulls ? pull(fetch) : stripe(fetch);
}

void Inbound::pull_through_fabric(Fetch& fetch) {
  std::shared_ptr<FabricImport> source = channel_.fabric()->import_memory(fetch.message->memory);
  uint64_t id = fetch.message->offer, nbytes = fetch.message->nbytes;
  if (source->nbytes() != nbytes || nbytes == 0)
    throw_malformed("the memory that it offered differs in size from its message");
  auto plan = std::make_shared<Plan>();
  plan->add({0, 0, nbytes});
  fetch.pulling = true;
  fetch.receive->note_touched(nbytes);
  streaming_ = false;
  state_.queue({.kind = ChannelFrame::kPulling, .id = id});
  source->start(
      {.to = &fetch.receive->params().layout,
       .plan = plan.get(),
       .gate = fetch.receive.get(),
       .on_progress = [channel = channel_.self()] { channel->note_progress(); },
       .on_end =
           [channel = channel_.self(), plan, id, number = fetch.number, receive = fetch.receive](
               Status outcome) { channel->pull_ended(id, number, receive, std::move(outcome)); }});
}

void Inbound::stripe(Fetch& fetch) {
  uint64_t id = fetch.message->offer;
  auto on_end = [channel = channel_.self(), id, number = fetch.number,
                 receive = fetch.receive](Status outcome) {
    channel->pull_ended(id, number, receive, std::move(outcome));
  };
  fetch.pulling = state_.stripes->fetch({id, fetch.message->nbytes, fetch.receive, on_end});
  if (!fetch.pulling) return stream(fetch);
  streaming_ = false;
  state_.queue({.kind = ChannelFrame::kPulling, .id = id});
}

void Inbound::stream(Fetch& fetch) {
  streaming_ = true;
  fetch.receive->note_backend(nullptr);
  fetch.number = ++last_fetch_;
  state_.queue({.kind = ChannelFrame::kFetch,
                .id = fetch.message->offer,
                .tag = fetch.number,
                .nbytes = fetch.landed});
}

void Inbound::pull(Fetch& fetch) {
  std::shared_ptr<Message> message = fetch.message;
  std::shared_ptr<Receive> receive = fetch.receive;
  std::atomic<uint64_t>& highest = state_.own_words->highest_pulled;
  highest = std::max(highest.load(), message->offer);
  // A sender counts a withdrawal before it reuses the memory. The count does not say of which
  // message, so any withdrawal that we have yet to read of ends the pull.
  auto check_source = [channel = channel_.self(), words = state_.peer_words, known = withdrawals_] {
    channel->note_progress();
    std::atomic_thread_fence(std::memory_order_acquire);
    return words->withdrawn == known ? Status{} : Status{Code::kStale, "withdrawn"};
  };
  if (!check_source().ok()) return stream(fetch);
  const Layout& to = receive->params().layout;
  auto plan = std::make_shared<Plan>();
  plan->add({0, 0, message->nbytes});
  ParallelCopy::Params params{.to = &to,
                              .plan = plan.get(),
                              .stores = ParallelCopy::stores_for(message->nbytes),
                              .gate = receive.get(),
                              .check_source = check_source};
  if (to.on_device()) return pull_to_device(fetch, std::move(params), std::move(plan));
  Status imported =
      attempt([&] { params.from = channel_.peer_memory()->import(message->memory, to.device()); });
  if (!imported.ok()) {
    if (std::exchange(why_not_pulled_, imported.cause) != imported.cause)
      log(Level::kInfo, "a message from " + channel_.peer().name +
                            " comes through the stream: " + imported.cause);
    return stream(fetch);
  }
  receive->note_backend(&PeerMemory::backend_of(message->memory).info);
  if (params.from->layout.nbytes() != message->nbytes)
    throw_malformed("the memory that it offered differs in size from its message");

  fetch.pulling = true;
  receive->note_touched(message->nbytes);
  streaming_ = false;
  uint64_t id = message->offer, number = fetch.number;
  if (pulled_in_turn_ + message->nbytes <= kPullBytesPerTurn) {
    pulled_in_turn_ += message->nbytes;
    return pull_ended(id, number, *receive, ParallelCopy::run(std::move(params), context_.workers));
  }
  params.on_end = [channel = channel_.self(), plan, id, number, receive](Status outcome) {
    channel->pull_ended(id, number, receive, std::move(outcome));
  };
  state_.queue({.kind = ChannelFrame::kPulling, .id = id});
  std::make_shared<ParallelCopy>(std::move(params), context_.workers)->start();
}

// A worker does the import too, since that may start the driver or wait for the sender.
void Inbound::pull_to_device(Fetch& fetch, ParallelCopy::Params params,
                             std::shared_ptr<Plan> plan) {
  fetch.pulling = true;
  fetch.receive->note_backend(&PeerMemory::backend_of(fetch.message->memory).info);
  fetch.receive->note_touched(fetch.message->nbytes);
  streaming_ = false;
  uint64_t id = fetch.message->offer;
  state_.queue({.kind = ChannelFrame::kPulling, .id = id});
  context_.workers.run([params = std::move(params), plan, channel = channel_.self(), id,
                        number = fetch.number, memory = fetch.message->memory,
                        receive = fetch.receive, &workers = context_.workers]() mutable {
    Status outcome = attempt([&] {
      params.from = channel->peer_memory()->import(memory, params.to->device());
      if (params.from->layout.nbytes() != plan->nbytes())
        throw_malformed("the memory that it offered differs in size from its message");
      require(ParallelCopy::run(std::move(params), workers));
    });
    attempt([&] {
      if (outcome.code == Code::kPathRefused)
        log(Level::kInfo, "a message from " + channel->peer().name +
                              " comes through the stream: " + outcome.cause);
      channel->pull_ended(id, number, receive, std::move(outcome));
    });
  });
}

void Inbound::pull_ended(uint64_t id, uint64_t number, Receive& receive, const Status& outcome) {
  Fetch* fetch = find(id, number);
  if (fetch == nullptr) return receive.match_again();
  fetch->pulling = false;
  if (receive.closed()) return;
  // The pid of a sender that has died can be another process's.
  if (outcome.ok() && (!state_.own_words || channel_.same_host()->peer_is_connected()))
    return complete(*fetch);
  // Retrying through the stream shows which end, if either, was at fault.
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
  state_.queue({.kind = ChannelFrame::kPause, .id = id});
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
    bool kept = channel_.matcher_for(fetch.message->key)->replace(*fetch.message, fetch.absorbing);
    return kept ? retire(id) : pause(id, *fetch.receive);
  }
  Completed& completed = completed_.emplace_back(fetch.receive);
  if (completed.pin && completed.receive->finish({}) && completed.receive->outcome().ok())
    retire(id);
}

void Inbound::retire(uint64_t id) {
  // Only a fetch that absorbs a message which a receive has dropped can still be running.
  if (auto fetch = fetches_.extract(id))
    fetch.mapped().receive->finish({Code::kCancelled, "the message was dropped"});
  auto offer = offers_.extract(id);
  if (!offer) return;
  offer_room_ += offer.mapped().charge;
  state_.queue({.kind = ChannelFrame::kDone, .id = id});
  state_.owes = true;
}

void Inbound::expire(const Heartbeat& heartbeat, Instant time) {
  for (auto& [_, fetch] : fetches_) {
    Status why = heartbeat.verdict(*fetch.receive, Heartbeat::Stage::kMoving, fetch.since, time);
    if (!why.ok()) fetch.receive->finish(std::move(why));
  }
}

void Inbound::tidy() {
  if (!offers_.empty()) return;
  offers_ = decltype(offers_)();
  fetches_ = decltype(fetches_)();
}

// Offers that nothing has matched stay in the matcher, so that the receive which is meant for one
// fails and does not get the message behind it.
void Inbound::fail_all(const Status& why) {
  for (auto& [_, fetch] : std::exchange(fetches_, {})) {
    fetch.message->gone = true;
    fetch.receive->finish(why);
  }
  offers_.clear();
}

}  // namespace ferry
