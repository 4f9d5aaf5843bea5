#pragma once

#include <map>
#include <unordered_map>

#include "engine/link.hpp"
#include "memory/copy.hpp"
#include "memory/plan.hpp"

namespace ferry {

class Transfer;

// Blocks until the operation is done, and throws unless it succeeded.
using Await = std::function<void(Operation&)>;

Answer call(const std::shared_ptr<Link>& link, Request request, Duration timeout,
            const Await& await);

// A peer's region, as seen through one link.
class Remote : public std::enable_shared_from_this<Remote> {
 public:
  // The region's memory, where this process can copy from it without the owner's help.
  struct Source {
    Layout layout;
    pid_t process = kHere;
    std::vector<std::shared_ptr<const Imports::Import>> mappings;
    std::shared_ptr<DeviceImport> devices;

    Gate* gate() const { return devices ? devices->gate() : nullptr; }
  };

  struct Path {
    Transport transport;
    std::shared_ptr<const Source> source;  // Null if the owner sends the bytes.
  };

  // Opens the region and picks the fastest transport that this link offers for reading it.
  Remote(std::shared_ptr<Link> link, const RegionKey& key, Duration timeout, const Await& await);
  ~Remote() { link_->detach(*this); }

  const std::shared_ptr<Link>& link() const { return link_; }
  const RegionKey& key() const { return key_; }
  const Listing& listing() const { return listing_; }
  bool allows(Transport transport) const;
  // Known only of a trusted local owner's region.
  bool on_device() const { return on_device_; }

  // None if no transport of this link can read the region.
  std::optional<Transport> transport();
  std::map<Transport, std::string> passed_over();

  // Throws if these blocks mix two element types, or overwrite their own source.
  void check_blocks(Direction direction, const Layout& local,
                    std::span<const Plan::Block> blocks) const;
  // Throws if the remote or its link is closed.
  Path read_path();
  // Whether what was copied from the `Source` up to now was the region's.
  Status check_source();
  // Unmaps the region if it has closed.
  void tidy();
  // Copies a small range on the calling thread. False if the read needs a `Transfer` after all.
  bool try_read_directly(const Source& source, Transport transport, const Layout& to,
                         uint64_t offset);
  // The kernel has stopped allowing cma. Says whether the ring can take over.
  bool give_up_cma(const std::string& why);

  bool owner_may_use_cma() const { return owner_may_use_cma_; }
  void note_owner_may_not_use_cma() { owner_may_use_cma_ = false; }

  // Transfers are pending from `track` to `untrack`. One that `follows` is told which to wait for.
  std::vector<std::shared_ptr<Transfer>> track(const std::shared_ptr<Transfer>& transfer,
                                               bool follows);
  void untrack(const Transfer& transfer, bool stopped_following);
  // Of its background writes and notifications.
  const std::shared_ptr<UnseenFailures>& failures() const { return failures_; }
  // For a remote that replaces one whose link has ended, before its first transfer.
  void succeed(const Remote& earlier) { failures_ = earlier.failures_; }
  std::vector<std::shared_ptr<Operation>> background_writes();
  // Returns when no transfer touches its buffer any more.
  void close();

 private:
  void choose_path(Duration timeout, const Await& await);
  std::shared_ptr<const Source> source_for(Transport transport, Duration timeout,
                                           const Await& await);
  std::shared_ptr<const Source> map_source(Duration timeout, const Await& await);
  std::shared_ptr<const Source> process_source();
  void add_device_span(Source& source, const Span& span);

  const std::shared_ptr<Link> link_;
  const RegionKey key_;
  Listing listing_;
  const std::weak_ptr<const Region> own_region_ = Region::in_this_process(key_);
  const bool on_device_ = !listing_.device_export.empty();
  std::atomic<bool> owner_may_use_cma_{true};
  std::shared_ptr<UnseenFailures> failures_ =
      std::make_shared<UnseenFailures>(link_->context().failures);

  std::mutex mutex_;
  std::optional<Path> path_;
  std::map<Transport, std::string> passed_over_;
  std::unordered_map<const Transfer*, std::shared_ptr<Transfer>> pending_;
  // Following the last follower is as good as following all that it follows, unless it gave up.
  decltype(pending_) unfollowed_;
  bool follow_all_ = false;
  bool closed_ = false;
};

}  // namespace ferry
