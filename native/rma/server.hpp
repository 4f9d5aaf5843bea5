#pragma once

#include "base/arrival_queue.hpp"
#include "engine/engine.hpp"
#include "net/listener.hpp"
#include "rma/link.hpp"
#include "rma/regions.hpp"

namespace ferry {

class ServerConnection;

struct Notification {
  uint64_t region_id;
  std::string peer;
  std::string payload;
};

// An engine's regions, its port, and the connections accepted on that port.
class Server final : public Service, public std::enable_shared_from_this<Server> {
 public:
  explicit Server(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void listen(const Endpoint& endpoint);
  Context& context() const { return *context_; }
  const Token& id() const { return listener_.id(); }
  uint16_t port() const { return listener_.port(); }
  // A look-up tells the engine's addresses, if it has several.
  void advertise(std::string addresses);
  std::string addresses();
  Regions& regions() { return regions_; }
  // The notifications that the owner has not collected yet.
  ArrivalQueue<Notification>& notifications() { return notifications_; }
  size_t connection_count() { return connections().size(); }

  void count_local_reads();

  // Closes connections with the same `hello.link` and an older epoch, so no old write lands later.
  void admit(ServerConnection& connection, const Hello& hello);
  // A write's copy to a device can outlast its connection, and must land before its writer's next.
  void note_late_copy(std::shared_ptr<Operation> copy);
  std::vector<std::shared_ptr<Operation>> late_copies();
  void forget(ServerConnection& connection);
  // A link's id is promised in the welcome, before its secret is known.
  uint64_t new_link_id() { return ++last_link_id_; }
  void add_link(const std::shared_ptr<Link>& link);
  // Throws if the link has ended.
  std::shared_ptr<Link> find_link(uint64_t id);

  // The owner counts as alive for as long as the timer thread is.
  void on_timer_start() override { regions_.table().claim(); }
  void on_timer_stop() override { regions_.table().abandon(); }
  void tick(bool tidies) override;
  void close() override;

 private:
  struct Entry {
    std::shared_ptr<ServerConnection> connection;
    uint64_t link = 0;
    uint64_t epoch = 0;
  };

  std::vector<std::shared_ptr<ServerConnection>> connections();

  const std::shared_ptr<Context> context_;
  Listener listener_;
  Regions regions_;
  ArrivalQueue<Notification> notifications_{65536, 64 * MiB};
  std::mutex mutex_;
  std::unordered_map<ServerConnection*, Entry> connections_;
  std::set<std::pair<uint64_t, ServerConnection*>> by_link_;
  std::string addresses_;
  std::vector<std::shared_ptr<Operation>> late_copies_;
  std::atomic<uint64_t> last_link_id_{0};
  std::unordered_map<uint64_t, std::weak_ptr<Link>> links_;
};

}  // namespace ferry
