#include "streams/ucx/library.hpp"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "streams/ucx/caller.hpp"

namespace ferry::ucx {
namespace {

// Forked children inherit these, and so can tell whether UCX was at work when they were made.
std::atomic<const Library*> loaded{nullptr};
std::atomic<int> users{0};
std::atomic<pid_t> user{0};

struct Loading {
  std::mutex mutex;
};

// On loading, UCX takes SIGHUP for its debug log, and the fault signals from Python's handler.
std::array<sighandler_t, 2> handlers_that_ucx_takes() {
  struct sigaction hangup{}, fault{};
  sigaction(SIGHUP, nullptr, &hangup);
  sigaction(SIGSEGV, nullptr, &fault);
  return {hangup.sa_handler, fault.sa_handler};
}

void give_back_signals(void* handle) {
  auto give_back = reinterpret_cast<void (*)()>(dlsym(handle, "ucs_debug_disable_signals"));
  bool wanted = std::getenv("UCX_HANDLE_ERRORS") || std::getenv("UCX_DEBUG_SIGNO");
  if (give_back != nullptr && !wanted) give_back();
}

std::unique_ptr<Library> open(const std::string& path) {
  auto handlers = handlers_that_ucx_takes();
  void* handle = dlopen(path.c_str(), RTLD_NOW);
  if (handle == nullptr) throw Error(Code::kUnavailable, dlerror());
  // If another library loaded UCX first, the handlers are that library's business.
  if (handlers_that_ucx_takes() != handlers) give_back_signals(handle);
  auto ucp = std::make_unique<Library>();
  ucp->handle = handle;
  auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr)
      throw Error(Code::kUnavailable, path + " lacks " + name + ": install UCX 1.10 or later");
  };
  find(ucp->get_version, "ucp_get_version");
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
  find(ucp->context_query, "ucp_context_query");
  find(ucp->context_print_info, "ucp_context_print_info");
  find(ucp->request_free, "ucp_request_free");
  find(ucp->status_string, "ucs_status_string");
  Caller::capture_log(handle);
  return ucp;
}

}  // namespace

void load(const std::string& path) {
  std::lock_guard lock(per_process<Loading>().mutex);
  if (loaded == nullptr) loaded = open(path).release();
}

const Library& library() {
  const Library* ucp = loaded;
  if (ucp == nullptr) throw Error(Code::kUnavailable, "UCX has not been loaded");
  return *ucp;
}

std::shared_ptr<void> use() {
  // A child's UCX would count on its parent's thread, and wait for locks that nobody will release.
  if (users > 0 && user != getpid()) {
    throw Error(Code::kUnavailable,
                "UCX cannot run in a process that was forked while UCX was in use: start the "
                "process with multiprocessing's \"spawn\" method");
  }
  user = getpid();
  ++users;
  return {nullptr, [](void*) { --users; }};
}

}  // namespace ferry::ucx
