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
              const Await& await);

// A peer's region, as seen through one peer.
class Remote : public std::enable_shared_from_this<Remote> {
 public:
  struct Path {
    Transport transport;
    std::shared_ptr<const CopySource> source;  // Null if the owner sends the bytes.
  };

  // Opens the region and picks the fastest transport that this peer offers for reading it.
  Remote(std::shared_ptr<Peer> peer, const RegionKey& key, Duration timeout, const Await& await);
  ~Remote() { peer_->detach(*this); }

  const std::shared_ptr<Peer>& peer() const { return peer_; }
  const RegionKey& key() const { return key_; }
  const Listing& listing() const { return listing_; }

  // Null if no transport of this peer can read the region.
  Transport transport();
  Reasons passed_over();

  // Throws if these blocks mix two element types, or overwrite their own source.
  void check_blocks(Direction direction, const Layout& local,
                    std::span<const Plan::Block> blocks) const;
  // Throws if the remote or its peer is closed.
  Path read_path();
  // Whether what was copied from the `CopySource` up to now was the region's.
  Status check_source();
  // Unmaps the region if it has closed.
  void tidy();
  // Copies a small range on the calling thread. False if the read needs a `Transfer` after all.
  bool try_read_directly(const Path& path, const Layout& to, uint64_t offset);
  // A copy back end has stopped working. Says whether the stream can take over.
  bool give_up(Transport backend, const std::string& why);

  // The back ends by which the owner may be asked to pull a write.
  TransportSet pull_backends() const {
    return {peer_->owner().memory->exportable().bits & ~refused_pulls_};
  }
  void note_pull_refused(Transport backend) { refused_pulls_ |= 1u << backend->bit; }

  // Transfers are pending from `track` to `untrack`. One that `follows` is told which to wait for.
  std::vector<std::shared_ptr<Transfer>> track(const std::shared_ptr<Transfer>& transfer,
                                               bool follows);
  void untrack(const Transfer& transfer, bool stopped_following);
  // Of its background writes and notifications.
  const std::shared_ptr<UnseenFailures>& failures() const { return failures_; }
  // For a remote that replaces one whose peer has ended, before its first transfer.
  void succeed(const Remote& earlier) { failures_ = earlier.failures_; }
  std::vector<std::shared_ptr<Operation>> background_writes();
  // Returns when no transfer touches its buffer any more.
  void close();

 private:
  void fetch_listing(uint16_t flags, Duration timeout, const Await& await);
  // Both return why not, unless they have set the path.
  std::string try_backend(const CopyBackend& backend, Duration timeout, const Await& await);
  std::string try_stream();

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
  // Following the last follower is as good as following all that it follows, unless it gave up.
  decltype(pending_) unfollowed_;
  bool follow_all_ = false;
  bool closed_ = false;
};

}  // namespace ferry
