#pragma once

#include "engine/engine.hpp"
#include "rma/peer.hpp"

namespace ferry {

// An engine's `Peer` objects. The pool checks their timeouts and closes the idle ones.
class PeerPool final : public Service {
 public:
  explicit PeerPool(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  // Null if the target is local and its owner is not here.
  std::shared_ptr<Peer> connect(Target target);
  std::vector<std::shared_ptr<Operation>> background_writes();
  size_t connection_count();

  void tick(bool tidies) override;
  void close() override;

 private:
  std::vector<std::shared_ptr<Peer>> open_peers();
  void close_idle_peers();

  const std::shared_ptr<Context> context_;
  std::mutex mutex_;
  bool closed_ = false;
  std::vector<std::shared_ptr<Peer>> peers_;
};

}  // namespace ferry
