#include "ucx/library.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "base/status.hpp"
#include "ucx/caller.hpp"
#include "ucx/descriptors.hpp"
#include "ucx/routes.hpp"

namespace ferry::ucx {
namespace {

// Forked children inherit these, and so can tell whether UCX was at work when they were made.
std::atomic<const Library*> loaded{nullptr};
std::atomic<int> users{0};
std::atomic<pid_t> user{0};

struct Loading {
  std::mutex mutex;
};

// A second libc would go on reading the first one's array after `setenv` has freed it.
void copy_environment(void* handle) {
  auto* copy = new std::vector<char*>();
  for (char** entry = environ; *entry != nullptr; ++entry) copy->push_back(strdup(*entry));
  copy->push_back(nullptr);
  *static_cast<char***>(dlsym(handle, "environ")) = copy->data();
}

// The two libcs share their cache of stacks, and each would free what the other has allocated for
// a thread. So the first starts them all.
int start_thread_for_ucx(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                         void* argument) {
  using Start = std::pair<void* (*)(void*), void*>;
  auto run = [](void* pointer) {
    std::unique_ptr<Start> start(static_cast<Start*>(pointer));
    library();
    return start->first(start->second);
  };
  auto* start = new (std::nothrow) Start(body, argument);
  int error = start != nullptr ? pthread_create(thread, attributes, run, start) : EAGAIN;
  if (error != 0) delete start;
  return error;
}

// On loading, UCX takes SIGHUP for its debug log, and the fault signals from Python's handler.
void give_back_signals(void* handle) {
  auto give_back = reinterpret_cast<void (*)()>(dlsym(handle, "ucs_debug_disable_signals"));
  bool wanted = std::getenv("UCX_HANDLE_ERRORS") || std::getenv("UCX_DEBUG_SIGNO");
  if (give_back != nullptr && !wanted) give_back();
}

std::unique_ptr<Library> open(const std::string& path, bool second_copy) {
  void* handle =
      second_copy ? dlmopen(LM_ID_NEWLM, path.c_str(), RTLD_NOW) : dlopen(path.c_str(), RTLD_NOW);
  if (handle == nullptr) {
    throw Error(
        Code::kUnavailable,
        std::string(second_copy ? "a forked child needs a copy of its own: " : "") + dlerror());
  }
  auto ucp = std::make_unique<Library>();
  ucp->handle = handle;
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
  find(ucp->context_query, "ucp_context_query");
  find(ucp->request_free, "ucp_request_free");
  find(ucp->status_string, "ucs_status_string");
  if (second_copy) {
    find(ucp->use_locale, "uselocale");
    copy_environment(handle);
    reroute(handle, {{"pthread_create", reinterpret_cast<void*>(start_thread_for_ucx)},
                     {"pthread_join", reinterpret_cast<void*>(pthread_join)}});
  }
  give_back_signals(handle);
  adopt_descriptors(handle);
  Caller::capture_log(handle);
  return ucp;
}

}  // namespace

void load(const std::string& path) {
  std::lock_guard lock(per_process<Loading>().mutex);
  // A child's UCX would count on its parent's thread, and wait for locks that nobody will release.
  bool inherited_at_work = users > 0 && user != getpid();
  if (loaded != nullptr && !inherited_at_work) return;
  loaded = open(path, inherited_at_work).release();
  users = 0;
}

const Library& library() {
  const Library* ucp = loaded;
  if (ucp == nullptr) throw Error(Code::kUnavailable, "UCX has not been loaded");
  if (ucp->use_locale != nullptr) ucp->use_locale(LC_GLOBAL_LOCALE);
  return *ucp;
}

std::shared_ptr<void> use() {
  user = getpid();
  ++users;
  return {nullptr, [](void*) { --users; }};
}

}  // namespace ferry::ucx
