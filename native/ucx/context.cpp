#include "ucx/context.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <vector>

#include "base/descriptor.hpp"
#include "ucx/caller.hpp"
#include "ucx/descriptors.hpp"

namespace ferry::ucx {
namespace {

struct Contexts {
  std::mutex mutex;
  std::weak_ptr<void> by_loopback[2];
};

// UCX_TLS: the transports to use or, after a ^, those to avoid.
class Choice {
 public:
  Choice() {
    const char* text = std::getenv("UCX_TLS");
    if (text == nullptr || text == std::string_view("all")) return;
    avoid_ = *text == '^';
    std::istringstream list(text + avoid_);
    for (std::string name; std::getline(list, name, ',');) names_.push_back(name);
  }

  bool allows(std::initializer_list<std::string_view> aliases) const {
    return (std::ranges::find_first_of(names_, aliases) != names_.end()) != avoid_;
  }

  // A System V segment outlives a process that is killed while making it, and does nothing that
  // UCX's POSIX memory does not. So it is used only where it is asked for by name.
  std::string without_system_v() const {
    std::string text = avoid_ ? "^sysv" : "";
    for (std::string name : names_) {
      if (!avoid_ && (name == "sm" || name == "shm" || name == "mm")) name = "posix";
      text += (text.empty() ? "" : ",") + name;
    }
    return text;
  }

 private:
  bool avoid_ = true;
  std::vector<std::string> names_;
};

void configure(void* config, bool loopback) {
  auto set_default = [&](const std::string& name, const char* value) {
    if (std::getenv(("UCX_" + name).c_str()) == nullptr)
      library().config_modify(config, name.c_str(), value);
  };
  Choice choice;
  library().config_modify(config, "TLS", choice.without_system_v().c_str());
  // Without it, UCX passes over shared memory for endpoints that must survive their peer.
  // With it and no shared memory, older versions warn.
  if (choice.allows({"sm", "shm", "mm", "posix", "sysv"})) set_default("MM_ERROR_HANDLING", "y");
  if (loopback && choice.allows({"tcp"})) set_default("NET_DEVICES", "lo");
}

std::shared_ptr<void> make_context(bool loopback) {
  std::shared_ptr<void> in_use = use();
  Caller ucp;
  void* config = nullptr;
  ucp.check("ucp_config_read", ucp->config_read(nullptr, nullptr, &config));
  configure(config, loopback);
  ContextParams params;
  void* made = nullptr;
  Result result = ucp->init_version(1, 10, &params, config, &made);
  ucp->config_release(config);
  ucp.check("ucp_init", result);
  return {made, [in_use](void* context) mutable {
            library().cleanup(context);
            in_use.reset();
          }};
}

}  // namespace

std::shared_ptr<void> context(bool loopback) {
  Contexts& contexts = per_process<Contexts>();
  std::lock_guard lock(contexts.mutex);
  require_spare_descriptors();
  std::shared_ptr<void> shared = contexts.by_loopback[loopback].lock();
  if (!shared) contexts.by_loopback[loopback] = shared = make_context(loopback);
  return shared;
}

}  // namespace ferry::ucx
