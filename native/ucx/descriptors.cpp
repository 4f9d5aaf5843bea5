#include "ucx/descriptors.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <span>
#include <string_view>
#include <unordered_map>

#include "base/descriptor.hpp"
#include "ucx/caller.hpp"
#include "ucx/routes.hpp"

namespace ferry::ucx {
namespace {

// As UCX would have called them. Its libc may be a second one, with an errno of its own.
struct {
  int (*socket)(int, int, int);
  int (*accept)(int, sockaddr*, socklen_t*);
  int (*epoll_create)(int);
  int (*eventfd)(unsigned, int);
  int (*timerfd_create)(int, int);
  int (*pipe)(int*);
  int (*memfd_create)(const char*, unsigned);
  int (*shm_open)(const char*, int, mode_t);
  int (*open)(const char*, int, ...);
  int (*close)(int);
} libc;

using Adopted = std::unordered_map<int, Descriptor>;

int adopt(Descriptor::Nursery& nursery, int fd) {
  if (fd < 0) return fd;
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  per_process<Adopted>().try_emplace(fd, nursery.adopt(fd));
  return fd;
}

// None of these calls blocks: UCX's listening sockets do not wait.
template <auto call, class... Arguments>
int adopting(Arguments... arguments) {
  Descriptor::Nursery nursery;
  return adopt(nursery, (libc.*call)(arguments...));
}

int make_pipe(int* ends) {
  Descriptor::Nursery nursery;
  if (libc.pipe(ends) != 0) return -1;
  for (int end : std::span(ends, 2)) adopt(nursery, end);
  return 0;
}

int close_descriptor(int fd) {
  {
    Descriptor::Nursery no_fork;
    if (per_process<Adopted>().erase(fd) > 0) return 0;
  }
  return libc.close(fd);
}

std::string memory_name(uint64_t id) { return "ucx-" + std::to_string(id); }

// Peers open it through /proc, so they never ask for the name that UCX gave.
int make_shared_memory(const char* name, int flags, mode_t mode) {
  if ((flags & O_CREAT) == 0) return libc.shm_open(name, flags, mode);
  std::string ours = memory_name(Caller::current() ? Caller::current()->id : 0);
  Descriptor::Nursery nursery;
  return adopt(nursery, libc.memfd_create(ours.c_str(), 0));
}

// UCX knows a peer's memory by the number of the peer's descriptor. Once the peer has closed, that
// number means nothing, or another connection's memory, or some file, and UCX would write to it.
int open_file(const char* path, int flags, mode_t mode) {
  Caller* caller = Caller::current();
  if (caller == nullptr || fnmatch("/proc/*/fd/*", path, 0) != 0)
    return libc.open(path, flags, mode);
  Descriptor held = Descriptor::open([&] { return ::open(path, O_PATH | O_CLOEXEC); });
  if (!held && errno != ENOENT) return libc.open(path, flags, mode);
  std::string pinned = "/proc/thread-self/fd/" + std::to_string(held.get());
  std::error_code ignored;
  std::string target = std::filesystem::read_symlink(pinned, ignored);
  for (uint64_t id : {caller->peer_id, caller->id}) {
    if (target.starts_with("/memfd:" + memory_name(id)))
      return libc.open(pinned.c_str(), flags, mode);
  }
  caller->peer_is_gone = true;
  return libc.open("", flags, mode);  // Fails, and sets the errno that UCX reads.
}

int unlink_shared_memory(const char*) { return 0; }

}  // namespace

void require_spare_descriptors() {
  Descriptor spare[32];
  for (Descriptor& one : spare) {
    one = Descriptor::open([] { return eventfd(0, EFD_CLOEXEC); });
    if (!one) throw_errno("starting UCX");
  }
}

void adopt_descriptors(void* libucp) {
  using Libc = decltype(libc);
  Routes routes;
  auto route = [&]<class Function>(const char* name, Function& original,
                                   std::type_identity_t<Function> replacement) {
    original = reinterpret_cast<Function>(dlsym(libucp, name));
    routes[name] = reinterpret_cast<void*>(replacement);
  };
  route("socket", libc.socket, adopting<&Libc::socket, int, int, int>);
  route("accept", libc.accept, adopting<&Libc::accept, int, sockaddr*, socklen_t*>);
  route("epoll_create", libc.epoll_create, adopting<&Libc::epoll_create, int>);
  route("eventfd", libc.eventfd, adopting<&Libc::eventfd, unsigned, int>);
  route("timerfd_create", libc.timerfd_create, adopting<&Libc::timerfd_create, int, int>);
  route("pipe", libc.pipe, make_pipe);
  route("close", libc.close, close_descriptor);
  const char* through_proc = std::getenv("UCX_POSIX_USE_PROC_LINK");
  if (through_proc == nullptr || *through_proc == 'y') {
    libc.memfd_create =
        reinterpret_cast<decltype(libc.memfd_create)>(dlsym(libucp, "memfd_create"));
    libc.open = reinterpret_cast<decltype(libc.open)>(dlsym(libucp, "open"));
    route("shm_open", libc.shm_open, make_shared_memory);
    routes["shm_unlink"] = reinterpret_cast<void*>(unlink_shared_memory);
    routes["open"] = reinterpret_cast<void*>(open_file);
  }
  reroute(libucp, routes);
}

}  // namespace ferry::ucx
