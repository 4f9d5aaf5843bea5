#include "ucx/library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/status.hpp"

namespace ferry::ucx {
namespace {

std::atomic<const Library*> loaded{nullptr};

// Forked children inherit these, and so can tell whether UCX was at work when they were made.
std::atomic<int> live_contexts{0};
std::atomic<pid_t> context_maker{0};

struct Contexts {
  std::mutex mutex;
  std::weak_ptr<void> by_loopback[2];
};

void require_not_inherited() {
  if (live_contexts > 0 && context_maker != getpid()) {
    throw Error(Code::kUnavailable,
                "UCX cannot start in a child that was forked while its parent had ucx connections: "
                "fork earlier, spawn, or use another transport");
  }
}

void set_default(void* config, const char* name, const char* value) {
  if (std::getenv((std::string("UCX_") + name).c_str()) == nullptr) {
    library().config_modify(config, name, value);
  }
}

bool may_use_shared_memory() {
  const char* chosen = std::getenv("UCX_TLS");
  std::string_view names = chosen != nullptr ? chosen : "all";
  bool named = false;
  for (const char* name : {"all", "sm", "shm", "mm", "posix", "sysv"})
    named |= names.find(name) != names.npos;
  return named != names.starts_with('^');
}

std::shared_ptr<void> make_context(bool loopback) {
  const Library& ucp = library();
  void* config = nullptr;
  ucp.check("ucp_config_read", ucp.config_read(nullptr, nullptr, &config));
  // Without it, UCX passes over shared memory for endpoints that must survive their peer.
  // With it and no shared memory, older versions warn.
  if (may_use_shared_memory()) set_default(config, "MM_ERROR_HANDLING", "y");
  if (loopback) set_default(config, "NET_DEVICES", "lo");
  ContextParams params;
  void* made = nullptr;
  context_maker = getpid();
  ++live_contexts;
  Result result = ucp.init_version(1, 10, &params, config, &made);
  ucp.config_release(config);
  if (result != kOk) --live_contexts;
  ucp.check("ucp_init", result);
  return {made, [](void* context) {
            library().cleanup(context);
            --live_contexts;
          }};
}

}  // namespace

void Library::check(const char* call, Result result) const {
  if (result >= kOk) return;
  throw Error(Code::kUnavailable,
              std::string("UCX's ") + call + " failed: " + status_string(result) +
                  " (see UCX_TLS and UCX_NET_DEVICES, or set UCX_LOG_LEVEL=info)");
}

void load(const std::string& path) {
  require_not_inherited();
  if (loaded != nullptr) return;
  void* handle = dlopen(path.c_str(), RTLD_NOW);
  if (handle == nullptr) throw Error(Code::kUnavailable, dlerror());
  auto ucp = std::make_unique<Library>();
  auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr)
      throw Error(Code::kUnavailable, path + " lacks " + name + ": install UCX 1.10 or later");
  };
  find(ucp->config_read, "ucp_config_read");
  find(ucp->config_modify, "ucp_config_modify");
  find(ucp->config_release, "ucp_config_release");
  find(ucp->init_version, "ucp_init_version");
  find(ucp->cleanup, "ucp_cleanup");
  find(ucp->worker_create, "ucp_worker_create");
  find(ucp->worker_destroy, "ucp_worker_destroy");
  find(ucp->worker_get_address, "ucp_worker_get_address");
  find(ucp->worker_release_address, "ucp_worker_release_address");
  find(ucp->worker_get_efd, "ucp_worker_get_efd");
  find(ucp->worker_arm, "ucp_worker_arm");
  find(ucp->worker_progress, "ucp_worker_progress");
  find(ucp->ep_create, "ucp_ep_create");
  find(ucp->ep_close_nbx, "ucp_ep_close_nbx");
  find(ucp->tag_send_sync_nbx, "ucp_tag_send_sync_nbx");
  find(ucp->tag_recv_nbx, "ucp_tag_recv_nbx");
  find(ucp->tag_recv_request_test, "ucp_tag_recv_request_test");
  find(ucp->request_check_status, "ucp_request_check_status");
  find(ucp->request_cancel, "ucp_request_cancel");
  find(ucp->request_free, "ucp_request_free");
  find(ucp->status_string, "ucs_status_string");
  loaded = ucp.release();
}

const Library& library() {
  if (loaded == nullptr) throw Error(Code::kUnavailable, "UCX has not been loaded");
  return *loaded;
}

std::shared_ptr<void> context(bool loopback) {
  require_not_inherited();
  Contexts& contexts = per_process<Contexts>();
  std::lock_guard lock(contexts.mutex);
  std::shared_ptr<void> shared = contexts.by_loopback[loopback].lock();
  if (!shared) contexts.by_loopback[loopback] = shared = make_context(loopback);
  return shared;
}

}  // namespace ferry::ucx
