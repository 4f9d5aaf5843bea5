#include "streams/ucx/context.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <vector>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "streams/ucx/caller.hpp"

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

  bool names_posix() const { return !avoid_ && allows({"posix"}); }

  // UCX's POSIX memory is either unsafe or left behind by a kill: see `open_posix_by_name`. A
  // System V segment is marked for removal as it is made, so it serves unless posix is named.
  std::string without_unnamed_posix() const {
    std::string text = avoid_ ? "^posix" : "";
    for (std::string name : names_) {
      if (!avoid_ && (name == "sm" || name == "shm" || name == "mm")) name = "sysv";
      text += (text.empty() ? "" : ",") + name;
    }
    return text;
  }

 private:
  bool avoid_ = true;
  std::vector<std::string> names_;
};

// By default UCX opens a peer's POSIX memory as /proc/PID/fd/N. Once the peer has closed, that
// number may mean any other file of the peer's, and UCX would write to it.
void open_posix_by_name(void* config) {
  if (std::getenv("UCX_POSIX_USE_PROC_LINK") != nullptr) return;
  unsigned major, minor, release;
  library().get_version(&major, &minor, &release);
  const char* name = major == 1 && minor < 17 ? "USE_PROC_LINK" : "POSIX_USE_PROC_LINK";
  if (library().config_modify(config, name, "n") != kOk)
    throw Error(Code::kUnavailable, "with this UCX, posix needs UCX_POSIX_USE_PROC_LINK=n");
}

void configure(void* config, bool loopback) {
  auto set_default = [&](const std::string& name, const char* value) {
    if (std::getenv(("UCX_" + name).c_str()) == nullptr)
      library().config_modify(config, name.c_str(), value);
  };
  Choice choice;
  library().config_modify(config, "TLS", choice.without_unnamed_posix().c_str());
  if (choice.names_posix()) open_posix_by_name(config);
  // Without this setting, UCX skips shared memory for endpoints that must survive their peer. With
  // the setting and no shared memory, older versions warn.
  if (choice.names_posix() || choice.allows({"sm", "shm", "mm", "sysv"}))
    set_default("MM_ERROR_HANDLING", "y");
  if (loopback && choice.allows({"tcp"})) set_default("NET_DEVICES", "lo");
}

std::shared_ptr<void> make_context(bool loopback) {
  std::shared_ptr<void> in_use = use();
  Caller ucp;
  void* config = nullptr;
  ucp.check("ucp_config_read", ucp->config_read(nullptr, nullptr, &config));
  std::unique_ptr<void, void (*)(void*)> release(config, library().config_release);
  configure(config, loopback);
  ContextParams params;
  void* made = nullptr;
  ucp.check("ucp_init", ucp->init_version(1, 10, &params, config, &made));
  return {made, [in_use](void* context) mutable {
            library().cleanup(context);
            in_use.reset();
          }};
}

}  // namespace

void require_spare_descriptors() {
  UniqueFd spare[32];
  for (UniqueFd& one : spare) {
    one = UniqueFd::open([] { return eventfd(0, EFD_CLOEXEC); });
    if (!one) throw_errno("starting UCX");
  }
}

std::shared_ptr<void> context(bool loopback) {
  Contexts& contexts = per_process<Contexts>();
  std::lock_guard lock(contexts.mutex);
  require_spare_descriptors();
  std::shared_ptr<void> shared = contexts.by_loopback[loopback].lock();
  if (!shared) contexts.by_loopback[loopback] = shared = make_context(loopback);
  return shared;
}

}  // namespace ferry::ucx
