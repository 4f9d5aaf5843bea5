#pragma once

#include "engine/engine.hpp"
#include "rma/link.hpp"

namespace ferry {

// An engine's links. It runs their clocks, and closes those that have been idle.
class LinkPool final : public Service {
 public:
  explicit LinkPool(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  // Null if the target is local and its owner is not here.
  std::shared_ptr<Link> connect(Target target);
  std::vector<std::shared_ptr<Operation>> background_writes();
  size_t connection_count();

  void tick(bool tidies) override;
  void close() override;

 private:
  std::vector<std::shared_ptr<Link>> open_links();
  void close_idle_links();

  const std::shared_ptr<Context> context_;
  std::mutex mutex_;
  bool closed_ = false;
  std::vector<std::shared_ptr<Link>> links_;
};

}  // namespace ferry
