#include "messaging/channel.hpp"

#include "messaging/channel_manager.hpp"

namespace ferry {

// How long a peer gets to close its own end, once its kernel has all that we owe it.
constexpr Duration kGoodbyeTime = std::chrono::milliseconds(250);
// With a timeout at least this long, an idle channel need not check it at every tick.
constexpr Duration kLongTimeout = std::chrono::seconds(10);
// Limits the bytes kept as copies of cancelled sends that the peer had begun to receive.
constexpr uint64_t kMaxCopiedBytes = 1024 * MiB;

Channel::Channel(std::unique_ptr<Stream> stream, std::shared_ptr<ChannelManager> manager,
                 ChannelParams params)
    : Connection(std::move(stream), manager->context()),
      manager_(std::move(manager)),
      context_(manager_->context()),
      params_(params),
      heartbeat_(context_.settings.timeout),
      reader_(read_frames()),
      writer_(write_frames()) {
  ended_->report_failure_to(context_.failures);
}

const std::shared_ptr<TagMatcher>& Channel::matcher_for(MatchKey key) const {
  return key.space == MatchKey::kPooled && params_.pooled ? manager_->pool() : matcher_;
}

void Channel::defer(Task task) {
  std::unique_lock lock(tasks_mutex_);
  if (stopping_) {
    lock.unlock();
    return task(why_stopped_);
  }
  tasks_.push_back(std::move(task));
  bool first = !has_tasks_.exchange(true);
  lock.unlock();
  if (first) notify();
}

void Channel::defer_while_open(std::function<void()> work) {
  defer([work = std::move(work)](const Status& stopped) {
    if (stopped.ok()) work();
  });
}

void Channel::run_tasks() {
  while (has_tasks_) {
    {
      std::lock_guard lock(tasks_mutex_);
      running_.swap(tasks_);
      has_tasks_ = false;
    }
    for (Task& task : running_) std::exchange(task, nullptr)(why_stopped());
    running_.clear();
  }
}

bool Channel::worth_a_brief_poll(const MessageOp& op) {
  if (op.params().layout.nbytes() > ProgressGuard::kPolledBytes) return false;
  uint32_t skips = polls_to_skip_.load(std::memory_order_relaxed);
  if (skips > 0) polls_to_skip_.store(skips - 1, std::memory_order_relaxed);
  return skips == 0;
}

void Channel::poll_briefly(MessageOp& op, ProgressGuard& guard) {
  constexpr Duration kBriefPoll = std::chrono::microseconds(1500);
  constexpr uint32_t kMaxBackoff = 256;
  op.stop_polling();
  ProgressGuard::poll({&guard, 1}, now() + kBriefPoll);
  backoff_ = op.done() ? 0 : std::min(2 * backoff_ + 1, kMaxBackoff);
  // The backoff is halved, so that a single miss skips no poll.
  polls_to_skip_ = backoff_ / 2;
}

std::pair<Transport, Reasons> Channel::path() const {
  Reasons passed_over;
  const CopyBackend* best = nullptr;
  for (const CopyBackend* backend : copy_backends()) {
    if (stream_type_with(stream_->bit)->reach != StreamType::Reach::kThisHost) break;
    if (!backend->info.expected_by(context_.settings.transports)) continue;
    std::string why = peer_memory()->why_not_usable(*backend);
    if (!why.empty()) {
      passed_over[&backend->info] = why;
    } else if (best = best && backend->limit ? best : backend; !backend->limit) {
      break;  // This back end takes any memory that the faster ones cannot.
    }
  }
  return {best ? &best->info : stream_, passed_over};
}

void Channel::send(std::shared_ptr<Send> send) {
  defer([this, send = std::move(send)](const Status& stopped) {
    if (!stopped.ok()) return void(send->finish(stopped));
    outbound_.add(send);
    outbound_.announce();
  });
}

void Channel::resume_sending() {
  defer_while_open([this] { outbound_.announce(); });
}

void Channel::withdraw(uint64_t offer, std::shared_ptr<Send> copy) {
  defer_while_open([=, this] { outbound_.withdraw(offer, copy); });
}

std::shared_ptr<Send> Channel::copy_of(const Send& send) {
  uint64_t nbytes = send.nbytes();
  if (stopping_ || nbytes + *copied_bytes_ > kMaxCopiedBytes) return nullptr;
  std::shared_ptr<Send> copy;
  attempt([&] {
    std::shared_ptr<std::byte> bytes = copy_of_bytes(send.params().layout);
    copy = std::make_shared<Send>(nullptr, MessageOp::Params{{}, layout_of(bytes.get(), nbytes)}, 0,
                                  "");
    *copied_bytes_ += nbytes;
    std::shared_ptr<void> charge(nullptr, [nbytes, all = copied_bytes_](void*) { *all -= nbytes; });
    copy->when_done([bytes, charge] {});
  });
  return copy;
}

void Channel::fetch(std::shared_ptr<Message> message, std::shared_ptr<Receive> receive) {
  defer([=, this](const Status& stopped) {
    if (stopped.ok()) return inbound_.fetch(message, receive);
    message->gone = true;
    receive->finish(stopped);
  });
}

void Channel::pause(uint64_t offer, std::shared_ptr<Receive> receive) {
  defer_while_open([=, this] { inbound_.pause(offer, *receive); });
}

void Channel::drop(uint64_t offer) {
  defer_while_open([=, this] { inbound_.retire(offer); });
}

void Channel::pull_ended(uint64_t offer, uint64_t number, std::shared_ptr<Receive> receive,
                         Status outcome) {
  defer([=, this](const Status& stopped) {
    if (!stopped.ok()) return void(receive->finish(stopped));
    inbound_.pull_ended(offer, number, *receive, outcome);
  });
}

void Channel::count(const MessageOp& op, PeerSeries::Kind kind, Transport transport) {
  if (!established()) return;
  const Status& outcome = op.outcome();
  series_->of(kind, transport ? transport : stream_)
      .record(outcome.code, outcome.ok() ? op.nbytes() : 0, now() - op.since());
}

void Channel::give_credit(uint64_t charge) {
  constexpr uint64_t kWorthAFrame = kEagerWindow / 8;
  uint64_t before = credit_due_.fetch_add(charge);
  if (before >= kWorthAFrame || before + charge < kWorthAFrame) return;
  defer_while_open([this] {
    uint64_t credit = credit_due_.exchange(0);
    eager_held_ -= credit;
    state_.queue({.kind = ChannelFrame::kCredit, .nbytes = credit});
  });
}

void Channel::advance(bool) {
  if (!open_) {
    open_ = opening_.step();
    wire().flush();
    if (!open_) return check_clocks();
    opened_->finish({});
  }
  // Counting as a poller means that tasks made in this turn run in it and wake no thread.
  ++pollers_;
  Status status = attempt([this] {
    inbound_.begin_turn();
    run_tasks();
    write();
    if (!inbound_.has_completed()) reader_.step();
    run_tasks();
    if (tick_due_) check_clocks();
    write();
    inbound_.end_turn();
  });
  --pollers_;
  if (!status.ok()) throw Error(std::move(status));
  if (!write_failure_.ok()) {
    // What the peer sent before it went must still be read.
    for (uint64_t before = ~0ull;
         std::exchange(before, wire().bytes_received()) != wire().bytes_received();) {
      wire().begin_turn();
      reader_.step();
    }
    if (wire().input_awaits_device()) return;
    throw Error(write_failure_);
  }
  busy_ = !flushed_ || !state_.outbox.empty() || inbound_.busy() || leaving_;
  lingers_ = inbound_.busy() && inbound_.streaming() && pollers_ == 0;
  // A thread that stopped polling during this turn left its tasks to us.
  if (has_tasks_ || (parked_ && awaited())) notify();
}

bool Channel::awaited() const {
  return busy_ || pending_ > 0 || (params_.pooled && manager_->pool()->awaited());
}

Wants Channel::wants() { return {.input = !parked_, .output = wire().wants().output}; }

void Channel::begin_close() {
  if (closing_.exchange(true)) return;
  Status why{Code::kCancelled, "the channel was closed"};
  matcher_->close(why);
  if (!opened_->closed() && !accepted_) return close(why);
  defer_while_open([=, this] { say_goodbye(why); });
}

void Channel::say_goodbye(const Status& why, std::string_view complaint) {
  stop(why);
  state_.queue({.kind = ChannelFrame::kGoodbye}, complaint.substr(0, kMaxGoodbyeBytes));
  leaving_ = true;
  delivered_at_ = now();
}

void Channel::stop(const Status& why) {
  std::vector<Task> left;
  {
    std::lock_guard lock(tasks_mutex_);
    if (stopping_) return;
    why_stopped_ = why;
    stopping_ = true;
    has_tasks_ = false;
    left.swap(tasks_);
  }
  fail_waiting([&](const Receive&) { return why; });
  outbound_.fail_all(why);
  inbound_.fail_all(why);
  for (Task& task : left) task(why);
  stopped_->finish({});
}

void Channel::fail_waiting(const std::function<Status(const Receive&)>& verdict) {
  matcher_->fail_waiting(verdict);
  if (!params_.pooled || pending_ == 0) return;
  manager_->pool()->fail_waiting([&](const Receive& receive) {
    return receive.channel().get() == this ? verdict(receive) : Status{};
  });
}

void Channel::tick(bool tidies) {
  unpark();
  bool urgent = timed_ > 0 || context_.settings.timeout < kLongTimeout;
  if (!busy_ && (pending_ == 0 || !(urgent || tidies))) return;
  tick_due_ = true;
  Status status;
  bool queued = false;
  // A thread that holds the lock is polling, and so checks the timeouts itself.
  try_look([&] {
    size_t before = state_.outbox.size();
    status = attempt([this] { check_clocks(); });
    queued = state_.outbox.size() > before;
    if (queued) busy_ = true;
  });
  if (!status.ok()) close(status);
  if (queued) notify();
}

void Channel::check_clocks() {
  tick_due_ = false;
  Instant time = now();
  if (!open_) return require(check_timeout(opening_time_, time - born_, kPeerIsSilent));
  if (leaving_) return check_goodbye(time);

  if (progressed_.exchange(false)) {
    heartbeat_.note_progress(time);
    if (state_.outbox.empty()) state_.queue({.kind = ChannelFrame::kProgress});
  }
  if (heartbeat_.ping_due(time, wire().bytes_received())) {
    if (wire().stream().undelivered() == 0) heartbeat_.note_reachable(time);
    if (state_.outbox.empty()) state_.queue({.kind = ChannelFrame::kPing});
  }
  // Going through every operation at every tick would make many pending ones slow.
  if (timed_ == 0 && !heartbeat_.unanswered(time)) return;
  outbound_.expire(heartbeat_, time);
  inbound_.expire(heartbeat_, time);
  fail_waiting([&](const Receive& receive) {
    return heartbeat_.verdict(receive, Heartbeat::Stage::kAwaitingMessage, receive.since(), time);
  });
}

void Channel::check_goodbye(Instant time) {
  uint64_t delivered = bytes_delivered();
  if (std::exchange(delivered_, delivered) != delivered) delivered_at_ = time;
  if (!owes() && time - delivered_at_ > kGoodbyeTime) {
    if (flushed_ && delivered == wire().bytes_sent()) throw Error(why_stopped_);
    // The goodbye is stuck behind a cancelled message. Nobody need wait for it, but the connection
    // stays, since without the goodbye the peer would take us for dead.
    ended_->finish({});
  }
  require(check_timeout(context_.settings.timeout, time - delivered_at_, kPeerIsSilent));
}

void Channel::on_tidy() {
  outbound_.tidy();
  inbound_.tidy();
  if (state_.outbox.empty()) state_.outbox.shrink_to_fit();
  if (running_.capacity() > 64) running_.shrink_to_fit();
}

void Channel::on_closing(const Status& why) {
  if (open_ && !closing_ && (why.code == Code::kPeerLost || why.code == Code::kTimeout))
    log(Level::kWarning, "lost the channel to " + peer_.name + ": " + why.cause);
  // A peer that has closed in good order needs none of the frames that we owe it.
  if (open_ && why.code != Code::kPeerClosed && owes()) {
    loss_ = {why.code == Code::kTimeout ? why.code : Code::kPeerLost,
             "completed sends did not reach " + peer_.name + ": " + why.cause};
  }
  stop(why);
  // Tasks are left in `running_` when an earlier task threw.
  for (Task& task : std::exchange(running_, {})) {
    if (task) task(why);
  }
  inbound_.end_turn();
  opening_ = {};
  reader_ = {};
  writer_ = {};
  state_ = {};
  if (open_) return;
  // A refusal may be queued.
  wire().begin_turn();
  wire().flush();
}

void Channel::on_closed(const Status& why) {
  if (stripes_) stripes_->close(why);
  opened_->finish(why);
  ended_->finish(loss_);
  manager_->forget(*this);
}

}  // namespace ferry
