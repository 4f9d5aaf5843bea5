#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "engine/context.hpp"
#include "rma/client_connection.hpp"
#include "rma/region_table.hpp"
#include "rma/remote_op.hpp"
#include "wire/listing.hpp"

namespace ferry {

class Remote;

// One engine's connections to one owner: a first connection for small requests and, to another
// host, further ones for bulk. It queues operations for them and times them out. If the owner has
// several addresses, each is a path, and the `Peer` outlasts the loss of all but one. Once closed
// it stays closed.
//
// Lock order: a connection's, then the `Peer`'s. No operation is finished under the latter.
class Peer : public std::enable_shared_from_this<Peer> {
 public:
  // What the handshake showed.
  struct Owner {
    Token id{};
    bool encrypted = false;
    std::shared_ptr<PeerMemory> memory;
    // `table` and `own_words` are set only for a trusted local owner.
    std::optional<RegionTable> table;
    std::shared_ptr<SharedWords> own_words;
  };

  // Who does the work of an operation at first.
  enum class Start {
    kByCaller,  // The caller goes on to `progress`.
    kNow,       // The caller sends what it can. It must hold no connection's lock.
    kByReactor,
  };

  // Null if the target is local and its owner is not here.
  static std::shared_ptr<Peer> connect(std::shared_ptr<Context> context, Target target);
  Peer(std::shared_ptr<Context> context, Target target);

  Context& context() const { return *context_; }
  const Target& target() const { return target_; }
  bool local() const { return target_.stream->reach == StreamType::Reach::kThisHost; }
  bool has_several_paths() const { return !target_.others.empty(); }
  // The stream transport that the connections use.
  Transport transport() const { return &target_.stream->info; }
  // Counts an operation that has ended. A latency of zero has not been measured.
  void count(PeerSeries::Kind kind, Transport transport, Code outcome, uint64_t nbytes,
             Duration latency);
  bool sample_due(Transport transport) {
    return series_.of(PeerSeries::kRead, transport).sample_due();
  }
  // Valid once any operation has succeeded.
  const Owner& owner() const { return owner_; }
  // That of the first connection. Null unless its stream has one.
  std::shared_ptr<Fabric> fabric();
  // Imports a region's memory. Device memory stays open until the region or this `Peer` closes.
  std::shared_ptr<const CopySource> import(uint64_t region_id, const Listing& listing);

  bool ready() const { return ready_; }
  bool closed() const { return closed_.load(std::memory_order_acquire); }
  // Valid once closed.
  const Status& why_closed() const { return why_closed_; }
  // Fails every pending operation with `why`.
  void close(const Status& why);

  // Starts the operation's clock without queueing it.
  bool watch(const std::shared_ptr<RemoteOp>& op);
  void unwatch(RemoteOp& op);
  void submit(const std::shared_ptr<RemoteOp>& op, RemoteOp::Route route, Start start);
  // Queues a write that must be retried, ahead of the writes that were behind it.
  void resubmit(const std::shared_ptr<RemoteOp>& op, RemoteOp::Route route);
  // Writes that wait for a device stream still land in start order. A write gets a turn if it
  // `waits`, or if an earlier write still does. It must finish its turn once it is submitted.
  struct Turn {
    std::shared_ptr<Operation> previous;
    std::shared_ptr<Operation> own;
  };
  Turn take_write_turn(bool waits);
  void progress(RemoteOp& op, Instant deadline);
  // Resets the stall clock for work that no connection sees.
  void note_progress() { other_progress_ = now(); }

  // Each `Remote` is attached for as long as it is open on this `Peer`.
  void attach(Remote& remote);
  void detach(Remote& remote);
  // Empty while a `Remote` or an operation uses this `Peer`.
  std::optional<Instant> idle_since();
  std::vector<std::shared_ptr<Operation>> background_writes();

  void expire_stalled();
  // Leaves the paths that have failed, and tries those again that have no connection.
  void mend_paths();
  void tidy();
  size_t connection_count();

  // Called by `ClientConnection`.
  void on_ready(ClientConnection& connection, Handshake& handshake);
  bool has_queued() const { return queued_ > 0; }
  bool pick(const ClientConnection& connection, InFlightRequest& sent);
  // Returns true if `sent` was its operation's last request.
  bool retire(const InFlightRequest& sent, const ClientConnection* connection);
  // The owner has let these writes expire. They are sent again, ahead of all later ones.
  void retry(std::deque<InFlightRequest> expired);
  // The connection has closed with these requests unanswered.
  void lose(ClientConnection& connection, const Status& why, uint64_t connection_id,
            std::deque<InFlightRequest> unanswered);

 private:
  using Queue = std::deque<std::shared_ptr<RemoteOp>>;

  std::vector<std::shared_ptr<ClientConnection>> connections();
  // Null if the target is local and its owner is not here. The caller opens the connection.
  std::shared_ptr<ClientConnection> dial(size_t path, bool bulk);
  // Brings each path up to so many bulk connections.
  void add_connections(size_t per_path);
  void take_back(std::deque<InFlightRequest>& requests, std::optional<uint64_t> lost_connection);
  void after_fence(uint64_t connection_id, const Served& served);
  bool takes_pieces(const ClientConnection& connection) const;
  bool pick_again(const ClientConnection& connection, InFlightRequest& sent);
  void notify_all();
  void recount();
  bool suits(const ClientConnection& connection, const RemoteOp& op) const;
  bool may_write(const ClientConnection& connection, const RemoteOp& op) const;
  bool pick_from(Queue& queue, const ClientConnection& connection, InFlightRequest& sent);
  void set_expiry(InFlightRequest& write);
  void notify_connections(const RemoteOp& op, const ClientConnection* except);
  Instant quiet_since() const;
  // An idle remote must not keep the owner's memory from being freed.
  void release_closed_regions();

  const std::shared_ptr<Context> context_;
  const Target target_;
  Owner owner_;
  Target further_;  // For the connections after the first, whose ticket may be stale by then.
  PeerSeries series_{context_->metrics, target_.name};
  std::atomic<Instant> other_progress_{};

  std::mutex remotes_mutex_;  // Locked before a `Remote`'s mutex.
  std::unordered_set<Remote*> remotes_;
  std::atomic<Instant> last_used_{now()};

  std::mutex mutex_;
  std::atomic<bool> closed_{false};
  Status why_closed_;
  std::atomic<bool> ready_{false};
  std::vector<std::shared_ptr<ClientConnection>> connections_;  // The first is for small requests.
  bool bulk_tried_ = false;
  bool bulk_ready_ = false;
  std::shared_ptr<Fabric> fabric_;
  // Why a path failed before any had worked, or why one that had worked now refuses us.
  Status refusal_;
  uint32_t answered_paths_ = 0;
  Instant last_dial_;
  // The requests to send again, in order. If one of a lost connection changes something, it waits
  // for its fence.
  struct Lost {
    InFlightRequest sent;
    std::optional<uint64_t> fenced_connection;
  };
  std::deque<Lost> lost_;
  unsigned fences_ = 0;
  struct Imported {
    uint32_t slot;
    std::shared_ptr<const CopySource> memory;
  };
  std::unordered_map<uint64_t, Imported> device_imports_;  // By region.
  std::shared_ptr<Operation> last_write_turn_;

  std::unordered_map<RemoteOp*, std::shared_ptr<RemoteOp>> watched_;
  Queue small_, bulk_;  // Their operations take turns.
  Queue writes_;        // Only the write at the front is served.
  std::atomic<size_t> queued_{0};
  unsigned turn_ = 0;
  unsigned writes_in_flight_ = 0;
  // Counts the writes in flight that a later write on the first connection could overtake.
  unsigned unordered_in_flight_ = 0;
};

}  // namespace ferry
