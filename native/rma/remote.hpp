#pragma once

#include <map>
#include <unordered_map>

#include "rma/peer.hpp"
#include "rma/regions.hpp"

namespace ferry {

class Transfer;

// Blocks until the operation is done, and throws unless it succeeded.
using Await = std::function<void(Operation&)>;

Response call(const std::shared_ptr<Peer>& peer, Request request, Duration timeout,
              const Await& await, std::string body = {});

// A region of another engine, opened through one `Peer`.
class Remote : public std::enable_shared_from_this<Remote> {
 public:
  struct Path {
    Transport transport;
    std::shared_ptr<const CopySource> source;  // Set for a copy back end.
    // Set if a fabric reads the region. With neither, the owner sends the bytes.
    std::shared_ptr<Fabric> fabric;
    std::shared_ptr<FabricImport> import;
  };

  // Opens the region and picks the fastest transport that `peer` offers for reading it.
  Remote(std::shared_ptr<Peer> peer, const RegionKey& key, Duration timeout, const Await& await);
  ~Remote() { peer_->detach(*this); }

  const std::shared_ptr<Peer>& peer() const { return peer_; }
  const RegionKey& key() const { return key_; }
  const Listing& listing() const { return listing_; }

  // Null if no transport of the `Peer` can read the region.
  Transport transport();
  Reasons passed_over();

  // Throws if these blocks mix two element types, or overwrite their own source.
  void check_blocks(Direction direction, const Layout& local,
                    std::span<const Plan::Block> blocks) const;
  // Throws if this `Remote` or its `Peer` is closed.
  Path read_path();
  // Fails unless the bytes copied from the `CopySource` so far were still the region's.
  Status check_source();
  // Unmaps the region if it has closed.
  void tidy();
  // Copies a small range on the calling thread. False if the read needs a `Transfer` after all.
  bool try_read_directly(const Path& path, const Layout& to, uint64_t offset);
  // A copy back end has stopped working. Says whether the stream can take over.
  bool give_up(Transport backend, const std::string& why);

  // Gets new keys in the background, if the `Peer` has changed to another fabric.
  void follow_fabric();

  // The back ends by which the owner may be asked to pull a write.
  TransportSet pull_backends() const {
    return {peer_->owner().memory->exportable().bits & ~refused_pulls_};
  }
  void note_pull_refused(Transport backend) { refused_pulls_ |= 1u << backend->bit; }

  // A transfer is pending from `track` to `untrack`. With `follows`, returns those it must await.
  std::vector<std::shared_ptr<Transfer>> track(const std::shared_ptr<Transfer>& transfer,
                                               bool follows);
  void untrack(const Transfer& transfer, bool stopped_following);
  // The unseen failures of this remote's background writes and notifications.
  const std::shared_ptr<UnseenFailures>& failures() const { return failures_; }
  // Inherits the failures of a `Remote` whose `Peer` has closed. Call it before any transfer.
  void succeed(const Remote& earlier) { failures_ = earlier.failures_; }
  std::vector<std::shared_ptr<Operation>> background_writes();
  // Returns when no transfer touches its buffer any more.
  void close();

 private:
  void fetch_listing(uint16_t flags, Duration timeout, const Await& await);
  // Each `try_` method sets the path, or returns the reason why it could not.
  std::string try_backend(const CopyBackend& backend, Duration timeout, const Await& await);
  std::string try_stream();
  void try_fabric(const std::shared_ptr<Fabric>& fabric, const Listing& listing);

  const std::shared_ptr<Peer> peer_;
  const RegionKey key_;
  Listing listing_;
  const std::weak_ptr<const Region> own_region_ = Region::in_this_process(key_);
  std::atomic<uint32_t> refused_pulls_{0};
  std::shared_ptr<UnseenFailures> failures_ =
      std::make_shared<UnseenFailures>(peer_->context().failures);

  std::mutex mutex_;
  std::optional<Path> path_;
  Reasons passed_over_;
  std::unordered_map<const Transfer*, std::shared_ptr<Transfer>> pending_;
  // The transfers that the next follower must await. The previous follower stands in for all that
  // it awaits, unless it gave up, which sets `follow_all_`.
  decltype(pending_) unfollowed_;
  bool reopening_ = false;
  bool follow_all_ = false;
  bool closed_ = false;
};

}  // namespace ferry
