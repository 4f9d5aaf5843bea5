#pragma once

#include <functional>

#include "messaging/inbound.hpp"
#include "messaging/outbound.hpp"
#include "messaging/tag_matcher.hpp"
#include "net/connection.hpp"

namespace ferry {

class ChannelListener;
class ChannelManager;

struct ChannelParams {
  uint64_t max_message_bytes = 0;
  bool pooled = false;       // Honours the `kPooled` and `kActive` key spaces.
  bool auto_accept = false;  // No user accepts the channel, so it lasts until the peer closes.
  // A listener with a secret admits those who know it, in place of those who know the key.
  std::optional<RegionKey> secret;
};

// Tagged messages, both ways, over one connection and its `Stripes`. Any thread may call the public
// methods, and none of them blocks: what needs the wire is deferred to whichever thread polls next.
class Channel final : public Connection {
 public:
  // What the opening handshake showed about the peer.
  struct PeerFacts {
    std::string name;
    Token listener{};
    TransportSet transports;
    bool encrypted = false;
  };

  Channel(std::unique_ptr<Stream> stream, std::shared_ptr<ChannelManager> manager,
          ChannelParams params);

  std::shared_ptr<Channel> self() { return std::static_pointer_cast<Channel>(shared_from_this()); }
  // Call either `connect` or `answer`, once.
  void connect(Target target, Duration timeout);
  void answer(std::shared_ptr<ChannelListener> listener);

  // Cancels what is pending. The connection lasts until the peer has the completed sends.
  void begin_close();
  bool closing() const { return closing_; }
  // Success for as long as new messages can come and go.
  Status why_stopped() const { return stopping_ ? why_stopped_ : Status{}; }
  const std::shared_ptr<Operation>& opened() const { return opened_; }
  const std::shared_ptr<Operation>& stopped() const { return stopped_; }
  // The `ended` operation fails if completed sends had to be given up.
  const std::shared_ptr<Operation>& ended() const { return ended_; }
  // The unseen failures of this channel's background sends.
  const std::shared_ptr<UnseenFailures>& failures() const { return failures_; }
  // Valid once opened.
  const PeerFacts& peer() const { return peer_; }
  Transport stream() const { return stream_; }
  const std::shared_ptr<Stripes>& stripes() const { return stripes_; }
  // Whether a further connection that said this hello belongs to this channel.
  bool owns_stripe(const Hello& hello) const;
  // How large messages arrive now, and why not by each copy back end that they do not use.
  std::pair<Transport, Reasons> path() const;
  const std::shared_ptr<TagMatcher>& matcher_for(MatchKey key) const;

  void tick(bool tidies);
  bool has_tasks() const override { return has_tasks_; }
  // An event loop polls for a moment before it waits for an operation, unless that has lately been
  // in vain.
  bool worth_a_brief_poll(const MessageOp& op);
  void poll_briefly(MessageOp& op, ProgressGuard& guard);

  // Called by operations and messages.
  void count_op(int change, bool timed) {
    pending_ += change;
    if (timed) timed_ += change;
  }
  void send(std::shared_ptr<Send> send);
  // Called when a send no longer waits for its stream.
  void resume_sending();
  // `copy`, if set, has the same bytes in memory of its own.
  void withdraw(uint64_t offer, std::shared_ptr<Send> copy);
  // Null if the channel has stopped, or holds as many such copies as it may.
  std::shared_ptr<Send> copy_of(const Send& send);
  void fetch(std::shared_ptr<Message> message, std::shared_ptr<Receive> receive);
  void pause(uint64_t offer, std::shared_ptr<Receive> receive);
  void drop(uint64_t offer);
  void pull_ended(uint64_t offer, uint64_t number, std::shared_ptr<Receive> receive,
                  Status outcome);
  void give_credit(uint64_t charge);
  void free_active(uint64_t charge) { inbound_.free_absorbed(charge); }
  void count(const MessageOp& op, PeerSeries::Kind kind, Transport transport);
  void note_progress() { progressed_.store(true, std::memory_order_relaxed); }

  Duration linger() const override { return lingers_ ? kSpin : Duration{}; }

 private:
  // If the channel stops first, a task gets the reason as `stopped` and runs outside any lock.
  using Task = std::function<void(const Status& stopped)>;

  void defer(Task task);
  void defer_while_open(std::function<void()> work);
  void run_tasks();
  bool awaits_peer() const override { return busy_ || (parked_ && awaited()); }
  // Something waits for input, so the channel must not stay parked.
  bool awaited() const;

  void advance(bool signalled) override;
  Wants wants() override;
  void on_tidy() override;
  void on_closing(const Status& why) override;
  void on_closed(const Status& why) override;

  // Defined in channel_opening.cpp.
  Coroutine greet(Target target);
  Token find_secret(const Hello& hello) const;
  Coroutine admit(std::shared_ptr<ChannelListener> listener);
  Coroutine read_opening();
  void note_established(Token stripe_key = {});

  // Defined in channel_frames.cpp.
  Coroutine read_frames();
  std::shared_ptr<Message> message_for(const ChannelFrame& frame);
  void handle(const ChannelFrame& frame, const std::string& body);
  Coroutine write_frames();
  void write();

  void stop(const Status& why);
  // Applies `verdict` to this channel's unmatched receives, in whichever matcher they wait.
  void fail_waiting(const std::function<Status(const Receive&)>& verdict);
  void say_goodbye(const Status& why, std::string_view complaint = {});
  void check_clocks();
  void check_goodbye(Instant time);
  // Whether the peer lacks a frame that a completed operation relies on.
  bool owes() { return state_.owes || bytes_delivered() < owed_until_; }

  const std::shared_ptr<ChannelManager> manager_;
  Context& context_;
  const ChannelParams params_;
  const std::shared_ptr<TagMatcher> matcher_ = std::make_shared<TagMatcher>();
  const std::shared_ptr<Operation> opened_ = std::make_shared<Operation>();
  const std::shared_ptr<Operation> stopped_ = std::make_shared<Operation>();
  const std::shared_ptr<Operation> ended_ = std::make_shared<Operation>();
  const std::shared_ptr<UnseenFailures> failures_ =
      std::make_shared<UnseenFailures>(context_.failures);
  PeerFacts peer_;
  Transport stream_ = nullptr;
  std::optional<PeerSeries> series_;
  std::shared_ptr<Stripes> stripes_;
  Token stripe_key_{};  // Set only at the end that listened.

  std::mutex tasks_mutex_;
  std::vector<Task> tasks_;
  Status why_stopped_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> has_tasks_{false};
  std::atomic<bool> closing_{false};
  // The listener may give the channel to the user a moment before it counts as opened.
  std::atomic<bool> accepted_{false};

  std::atomic<int> pending_{0};
  std::atomic<int> timed_{0};  // Counts the operations that have their own timeout.
  std::atomic<uint64_t> credit_due_{0};
  std::atomic<uint64_t> eager_held_{0};
  const std::shared_ptr<std::atomic<uint64_t>> copied_bytes_ =
      std::make_shared<std::atomic<uint64_t>>(0);
  std::atomic<bool> progressed_{false};
  std::atomic<bool> tick_due_{false};
  std::atomic<bool> busy_{true};  // The last turn left work.
  std::atomic<bool> lingers_{false};
  // Polls that found nothing make an event loop skip the next ones, more each time.
  std::atomic<uint32_t> polls_to_skip_{0};
  std::atomic<uint32_t> backoff_{0};

  // The connection's lock guards the rest.
  ChannelState state_;
  Outbound outbound_{*this, context_.workers, state_};
  Inbound inbound_{*this, context_, state_};
  Heartbeat heartbeat_;
  Coroutine opening_, reader_, writer_;
  std::vector<Task> running_;
  const Instant born_ = now();
  Duration opening_time_ = kForever;  // For an incoming channel, the listener sets the limit.
  bool open_ = false;
  bool flushed_ = false;
  Status write_failure_;
  uint64_t owed_until_ = 0;  // The position in the stream that completed operations rely on.
  bool leaving_ = false;
  Status loss_;  // Why completed sends were given up.
  uint64_t delivered_ = 0;
  Instant delivered_at_;
};

}  // namespace ferry
