#pragma once

#include <list>

#include "device/registered_memory.hpp"
#include "net/fabric.hpp"
#include "streams/rdma/descriptor.hpp"
#include "streams/rdma/rails.hpp"
#include "streams/rdma/registration.hpp"

namespace ferry::rdma {

// A peer's export. Once a key has been refused, trying it again would only break a rail again.
struct Source {
  const Descriptor descriptor;
  std::atomic<bool> revoked{false};
};

// Memory of ours that is registered on every port of a connection.
struct Buffer {
  std::span<std::byte> bytes;
  std::vector<uint32_t> keys;
  std::shared_ptr<const void> keeper;
};

// Carries out the reads of one connection. They take turns, a piece at a time, and each piece goes
// to the rail with the least load. A piece whose rail breaks goes on over another.
class Reader : public std::enable_shared_from_this<Reader> {
 public:
  // A piece whose destination cannot be registered passes through `bounce`.
  Reader(std::shared_ptr<Rails> rails, std::vector<std::shared_ptr<Domain>> domains, Buffer bounce,
         Workers& workers, std::string peer_name);

  void start(std::shared_ptr<Source> source, FabricImport::Read params);
  // Call it whenever `Rails::progress` has said so.
  void resume();
  void tidy();
  // Call it after closing the rails. Once this returns, no read changes any memory.
  void close();

 private:
  struct Read;
  struct Flight {
    std::shared_ptr<Read> read;
    Piece piece;
    std::shared_ptr<Batch> batch = std::make_shared<Batch>();
    std::vector<std::shared_ptr<Registration>> registrations;
    uint64_t bounce_units = 0;  // A bit for each unit of the bounce buffer that it has.
    uint64_t reported_bytes = 0;
  };

  void run(bool on_worker);
  void advance();
  bool launch(const std::shared_ptr<Read>& read);
  void aim_at_destination(Flight& flight, const Rails::Choice& rail);
  void aim_at_bounce(Flight& flight, const Rails::Choice& rail);
  std::shared_ptr<Registration> registration_of_held(const Range& range, size_t port);
  uint64_t direct_room(const Read& read) const;
  uint64_t bounce_room() const;
  std::byte* bounce_of(const Flight& flight) const;
  void land(Flight& flight);

  const std::shared_ptr<Rails> rails_;
  Workers& workers_;
  const std::string peer_name_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Read>> arrived_;
  size_t reads_ = 0;
  size_t slow_reads_ = 0;  // Those that register memory or wait for a device.
  bool running_ = false;
  bool due_ = false;
  bool tidy_due_ = false;
  bool keeps_held_ = false;

  std::mutex landing_mutex_;
  std::atomic<bool> closed_{false};

  // Only the thread that is `running_` uses the members below.
  std::vector<std::shared_ptr<Domain>> domains_;
  std::vector<Port> ports_;
  Buffer bounce_;
  uint64_t free_units_ = ~0ull;
  std::deque<std::shared_ptr<Read>> waiting_;  // They have pieces to launch.
  std::list<Flight> flights_;
  // By range and port. A registration that was refused is null.
  std::map<std::pair<std::shared_ptr<RegisteredMemory::Range>, size_t>,
           std::shared_ptr<Registration>>
      held_;
  bool told_of_staging_ = false;
};

}  // namespace ferry::rdma
