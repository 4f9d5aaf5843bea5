#pragma once

#include "engine/context.hpp"
#include "net/connection.hpp"
#include "rma/link.hpp"
#include "rma/regions.hpp"

namespace ferry {

class Server;

// The owner's end of a connection. It answers one request after another, and trusts none.
class ServerConnection final : public Connection {
 public:
  ServerConnection(std::unique_ptr<Stream> stream, std::shared_ptr<Server> server);

  // Adds a local peer's counts of its own reads to our metrics. Any thread may call it.
  void count_local_reads();

  Duration linger() const override { return lingers_ ? kSpin : Duration{}; }

 private:
  void advance(bool signalled) override;
  void on_tidy() override;
  Wants wants() override { return {!background_ && wire().wants().input, wire().wants().output}; }
  void on_closing(const Status& why) override;
  void on_closed(const Status& why) override;

  std::shared_ptr<Connection> self() {
    return std::static_pointer_cast<Connection>(shared_from_this());
  }
  Coroutine serve();
  Token find_secret(const Hello& hello, bool trusted);
  Coroutine admit();
  // Handles the request, and sets `payload_` if a payload follows the request or its reply.
  void handle();
  // Sets `region_` if the request's token is that of an open region.
  void find_region();
  // What the request's bodies are sealed with. A request that names no region has zeros.
  Token sealing_secret() const { return region_ ? region_->key().secret : Token{}; }
  // Returns the size of `extents_`.
  uint64_t check_access(Direction direction) const;
  void prepare_payload();
  // Throws if the write, or one that the client has yet to send again, has expired.
  void set_expiry();
  // Answers a write. A failure after its expiry counts as that.
  void report_write(const Status& outcome, uint16_t flags = 0);
  void open_region();
  // Returns what ends the request, from any thread.
  std::function<void(Status)> go_to_background();
  void pull();
  void pull_through_fabric(std::string_view descriptor);
  Plan plan_of_pull(uint64_t from) const;
  void fence();
  void leave_note();
  void remove_note();
  void lease();
  // Leaves the description out if the peer has seen it.
  void reply_with_board();
  void reply(uint64_t value = 0, std::string_view text = {});
  void refuse(const Status& why, uint16_t flags = 0, uint64_t value = 0);
  Status outcome_of_payload() const;
  void report_pull(const Status& status);
  void report_background();
  void count_request();

  const std::shared_ptr<Server> server_;
  Context& context_;
  Coroutine coroutine_;
  std::shared_ptr<Link> link_;
  const std::shared_ptr<Served> served_ = std::make_shared<Served>();
  bool between_frames_ = false;
  std::atomic<bool> lingers_{true};
  Duration welcomed_{};  // The `uptime` from which the client counts expiries.
  bool writes_expired_ = false;

  std::weak_ptr<Region> noted_;  // The region on whose board this connection has a note.
  std::optional<PeerSeries> series_;
  std::mutex reads_mutex_;
  std::shared_ptr<SharedWords> peer_words_;
  std::map<Transport, std::array<uint64_t, 2>> counted_reads_;

  // The state of the request being served.
  Instant started_;
  Transport transport_ = nullptr;
  uint64_t nbytes_ = 0;
  Status refusal_;
  // Set while a worker or the fabric does the request.
  struct Background : Operation {
    std::string reply;
  };
  std::shared_ptr<Background> background_;
  Request request_;
  std::string body_;
  std::shared_ptr<Region> region_;
  std::vector<Extent> extents_;
  Payload payload_;
  Expiry expiry_;
  std::optional<Instant> watch_ends_;
};

}  // namespace ferry
