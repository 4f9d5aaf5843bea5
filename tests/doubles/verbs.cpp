// A double of libibverbs, for reliable connected RDMA reads between processes of one host.
//
// A thread for each queue pair plays the port. It finds the peer's tables through the GID, which
// holds a pid and an address, so the peer's threads take no part, as with a card.
//
// DOUBLE_RDMA_PORTS   how many devices there are, "double0" and so on; 2 by default
// DOUBLE_RDMA_FOLDER  a file here with a device's name takes its link down, and one with "-drops"
//                     after the name makes the link drop everything
// DOUBLE_RDMA_RATE    the bytes that a queue pair reads in a second; by default no limit
// DOUBLE_PEERMEM=1    device memory registers by its address, and not as a dma-buf

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "verbs_abi_checks.hpp"

#undef ibv_query_port
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using namespace std::chrono_literals;

constexpr uint32_t kSlots = 1 << 14, kQueueSlots = 1 << 10;
constexpr int kMaxDevices = 4;
// The table has what Linux gives a RoCE port, and only its last entry crosses routers.
constexpr int kGids = 4;

struct RegionSlot {
  uint64_t serial, domain, address, nbytes, memory;
  uint32_t key, access;
};

struct QueueSlot {
  uint64_t domain;
  uint32_t number, peer, state, first_packet;
};

struct Tables {
  RegionSlot regions[kSlots];
  QueueSlot queues[kQueueSlots];
} tables;

std::mutex table_mutex;
uint64_t last_serial = 0;
const int fork_handlers = pthread_atfork([] { table_mutex.lock(); }, [] { table_mutex.unlock(); },
                                         [] { table_mutex.unlock(); });

struct __attribute__((packed)) Gid {
  uint8_t prefix[3], subnet;
  pid_t process;
  Tables* tables;
};

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

int index_of(ibv_context* context) { return context->device->name[6] - '0'; }

bool is_marked(int device, const char* suffix = "") {
  const char* folder = getenv("DOUBLE_RDMA_FOLDER");
  return folder &&
         access((folder + ("/double" + std::to_string(device)) + suffix).c_str(), F_OK) == 0;
}

template <class T>
T* failing(int number) {
  errno = number;
  return nullptr;
}

bool peek(pid_t process, void* to, const void* from, size_t nbytes) {
  iovec here{to, nbytes}, there{const_cast<void*>(from), nbytes};
  return process_vm_readv(process, &here, 1, &there, 1, 0) == static_cast<ssize_t>(nbytes);
}

void poke(pid_t process, void* to, const void* from, size_t nbytes) {
  iovec here{const_cast<void*>(from), nbytes}, there{to, nbytes};
  process_vm_writev(process, &here, 1, &there, 1, 0);
}

bool covers(const RegionSlot& region, uint32_t key, uint64_t domain, uint32_t access,
            uint64_t address, uint64_t nbytes) {
  return region.serial != 0 && region.key == key && region.domain == domain &&
         region.access & access && address >= region.address && nbytes <= region.nbytes &&
         address - region.address <= region.nbytes - nbytes;
}

struct Domain : ibv_pd {
  uint64_t serial;
  std::atomic<int> users{0};
};

struct Region : ibv_mr {
  void* mapping = nullptr;
  size_t mapped_bytes = 0;
};

struct Completions : ibv_cq {
  void add(uint64_t id, ibv_wc_status status) {
    std::lock_guard lock(mutex);
    if (entries.size() > static_cast<size_t>(cqe)) abort();
    entries.push_back({.wr_id = id, .status = status});
    if (std::exchange(armed, false)) eventfd_write(channel->fd, 1);
  }

  std::mutex mutex;
  std::deque<ibv_wc> entries;
  bool armed = false;
  std::atomic<int> unacknowledged{0};
};

struct Channel : ibv_comp_channel {
  Completions* completions = nullptr;
};

struct Queue : ibv_qp {
  struct Read {
    uint64_t id, from;
    uint32_t key;
    ibv_sge to;
  };

  QueueSlot& slot() { return tables.queues[qp_num % kQueueSlots]; }
  void run();
  ibv_wc_status carry_out(const Read& read, std::unique_lock<std::mutex>& lock);

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Read> reads;
  uint32_t depth = 0, first_packet = 0;
  bool ended = false;
  Gid peer{};
  std::chrono::nanoseconds patience{};
  std::vector<char> packet;
  std::thread port;
};

ibv_wc_status Queue::carry_out(const Read& read, std::unique_lock<std::mutex>& lock) {
  auto pause = [&](auto time) {
    return !changed.wait_for(lock, time, [&] { return ended || slot().state == IBV_QPS_ERR; });
  };
  if (long rate = setting("DOUBLE_RDMA_RATE", 0); rate && !pause(read.to.length * 1000000us / rate))
    return IBV_WC_WR_FLUSH_ERR;
  QueueSlot theirs{}, *at = &peer.tables->queues[slot().peer % kQueueSlots];
  auto answers = [&] {
    return !is_marked(peer.subnet) && !is_marked(peer.subnet, "-drops") &&
           peer.subnet == index_of(context) && peek(peer.process, &theirs, at, sizeof theirs) &&
           theirs.number == slot().peer && theirs.peer == qp_num &&
           theirs.first_packet == first_packet &&
           (theirs.state == IBV_QPS_RTR || theirs.state == IBV_QPS_RTS);
  };
  for (auto until = std::chrono::steady_clock::now() + patience; !answers();) {
    if (!pause(20ms)) return IBV_WC_WR_FLUSH_ERR;
    if (std::chrono::steady_clock::now() > until) return IBV_WC_RETRY_EXC_ERR;
  }

  RegionSlot before{}, after{}, *region = &peer.tables->regions[(read.key >> 8) % kSlots];
  packet.resize(read.to.length);
  bool allowed =
      peek(peer.process, &before, region, sizeof before) &&
      covers(before, read.key, theirs.domain, IBV_ACCESS_REMOTE_READ, read.from, packet.size()) &&
      peek(peer.process, packet.data(),
           reinterpret_cast<char*>(before.memory + (read.from - before.address)), packet.size()) &&
      peek(peer.process, &after, region, sizeof after) && after.serial == before.serial;
  if (!allowed) {
    uint32_t broken = IBV_QPS_ERR;
    if (!answers()) return IBV_WC_RETRY_EXC_ERR;
    poke(peer.process, &at->state, &broken, sizeof broken);
    return IBV_WC_REM_ACCESS_ERR;
  }
  std::lock_guard tables_lock(table_mutex);
  const RegionSlot& own = tables.regions[(read.to.lkey >> 8) % kSlots];
  if (!covers(own, read.to.lkey, slot().domain, IBV_ACCESS_LOCAL_WRITE, read.to.addr,
              packet.size()))
    return IBV_WC_LOC_PROT_ERR;
  poke(getpid(), reinterpret_cast<char*>(own.memory + (read.to.addr - own.address)), packet.data(),
       packet.size());
  return IBV_WC_SUCCESS;
}

void Queue::run() {
  while (true) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [this] { return ended || !reads.empty(); });
    if (ended) return;
    Read read = reads.front();
    ibv_wc_status status =
        slot().state == IBV_QPS_RTS ? carry_out(read, lock) : IBV_WC_WR_FLUSH_ERR;
    if (status != IBV_WC_SUCCESS) slot().state = IBV_QPS_ERR;
    reads.pop_front();
    static_cast<Completions*>(send_cq)->add(read.id, status);
    lock.unlock();
    std::this_thread::yield();
  }
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
  auto& queue = *static_cast<Queue*>(qp);
  std::lock_guard lock(queue.mutex);
  for (; (*refused = request); request = request->next) {
    if (request->opcode != IBV_WR_RDMA_READ || request->num_sge != 1 ||
        queue.slot().state < IBV_QPS_RTS)
      return EINVAL;
    if (queue.reads.size() == queue.depth) return ENOMEM;
    queue.reads.push_back(
        {request->wr_id, request->wr.rdma.remote_addr, request->wr.rdma.rkey, *request->sg_list});
  }
  queue.changed.notify_one();
  return 0;
}

int poll_cq(ibv_cq* cq, int most, ibv_wc* out) {
  auto& completions = *static_cast<Completions*>(cq);
  std::lock_guard lock(completions.mutex);
  int count = 0;
  for (; count < most && !completions.entries.empty(); completions.entries.pop_front())
    out[count++] = completions.entries.front();
  return count;
}

int req_notify_cq(ibv_cq* cq, int) {
  auto& completions = *static_cast<Completions*>(cq);
  std::lock_guard lock(completions.mutex);
  completions.armed = true;
  return 0;
}

// The lowest free slot is used again at once, as on a card, so a stale key soon names new memory.
Region* add_region(ibv_pd* pd, void* memory, size_t nbytes, uint64_t address, unsigned access) {
  if (nbytes == 0 || (reinterpret_cast<uintptr_t>(memory) ^ address) % getpagesize() != 0)
    return failing<Region>(EINVAL);
  std::lock_guard lock(table_mutex);
  uint32_t index = 0;
  while (index < kSlots && tables.regions[index].serial != 0) ++index;
  if (index == kSlots) return failing<Region>(ENOMEM);
  auto* region = new Region();
  region->pd = pd;
  region->lkey = region->rkey = index << 8;
  auto& domain = *static_cast<Domain*>(pd);
  ++domain.users;
  tables.regions[index] = {
      ++last_serial, domain.serial, address, nbytes, reinterpret_cast<uintptr_t>(memory),
      region->lkey,  access};
  return region;
}

Region* add_file(ibv_pd* pd, int fd, uint64_t offset, size_t nbytes, uint64_t address,
                 unsigned access) {
  void* mapping = mmap(nullptr, offset + nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapping == MAP_FAILED) return nullptr;
  Region* region = add_region(pd, static_cast<char*>(mapping) + offset, nbytes, address, access);
  if (region == nullptr) return munmap(mapping, offset + nbytes), nullptr;
  region->mapping = mapping;
  region->mapped_bytes = offset + nbytes;
  return region;
}

// The double of libcuda keeps device memory in files, and hands them out as dma-bufs.
Region* add_device_memory(ibv_pd* pd, uint64_t start, size_t nbytes, uint64_t address,
                          unsigned access) {
  void* cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (cuda == nullptr) return failing<Region>(EFAULT);
  auto range_of = reinterpret_cast<int (*)(uint64_t*, size_t*, uint64_t)>(
      dlsym(cuda, "cuMemGetAddressRange_v2"));
  auto file_of = reinterpret_cast<int (*)(int*, uint64_t, size_t, int, uint64_t)>(
      dlsym(cuda, "cuMemGetHandleForAddressRange"));
  uint64_t base;
  size_t length;
  int fd;
  if (range_of(&base, &length, start) != 0 || file_of(&fd, base, getpagesize(), 1, 0) != 0)
    return failing<Region>(EFAULT);
  Region* region = add_file(pd, fd, start - base, nbytes, address, access);
  close(fd);
  return region;
}

}  // namespace

EXPORT ibv_device** ibv_get_device_list(int* count) {
  static ibv_device devices[kMaxDevices];
  *count = setting("DOUBLE_RDMA_PORTS", 2);
  auto** list = new ibv_device*[*count + 1]();
  for (int i = 0; i < *count; ++i) {
    if (!devices[i].name[0]) snprintf(devices[i].name, sizeof devices[i].name, "double%d", i);
    list[i] = &devices[i];
  }
  return list;
}

EXPORT void ibv_free_device_list(ibv_device** list) { delete[] list; }
EXPORT ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

EXPORT const char* ibv_wc_status_str(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "another error";
}

EXPORT ibv_context* ibv_open_device(ibv_device* device) {
  int commands = eventfd(0, EFD_CLOEXEC), events = eventfd(0, EFD_CLOEXEC);
  if (commands < 0 || events < 0) return close(commands), failing<ibv_context>(EMFILE);
  auto* context = new ibv_context{.device = device, .cmd_fd = commands, .async_fd = events};
  context->ops.post_send = post_send;
  context->ops.poll_cq = poll_cq;
  context->ops.req_notify_cq = req_notify_cq;
  return context;
}

EXPORT int ibv_close_device(ibv_context* context) {
  close(context->cmd_fd);
  close(context->async_fd);
  delete context;
  return 0;
}

EXPORT int ibv_query_device(ibv_context*, ibv_device_attr* limits) {
  *limits = {.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1};
  return 0;
}

EXPORT int ibv_query_port(ibv_context* context, uint8_t, _compat_ibv_port_attr* out) {
  *reinterpret_cast<ibv_port_attr*>(out) = {
      .state = is_marked(index_of(context)) ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
      .active_mtu = IBV_MTU_4096,
      .link_layer = IBV_LINK_LAYER_ETHERNET};
  return 0;
}

EXPORT ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t, uint32_t,
                                    size_t) {
  for (uint32_t i = 0; i < kGids; ++i) {
    Gid gid{{0xfd}, static_cast<uint8_t>(index_of(context)), getpid(), &tables};
    if (i < 2) gid = {{0xfe, 0x80}};
    entries[i] = {.gid_index = i,
                  .port_num = 1,
                  .gid_type = i % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1};
    std::memcpy(&entries[i].gid, &gid, sizeof gid);
  }
  return kGids;
}

EXPORT ibv_pd* ibv_alloc_pd(ibv_context* context) {
  auto* domain = new Domain();
  domain->context = context;
  std::lock_guard lock(table_mutex);
  domain->serial = ++last_serial;
  return domain;
}

// The library would return EBUSY and leak the domain.
EXPORT int ibv_dealloc_pd(ibv_pd* pd) {
  if (static_cast<Domain*>(pd)->users > 0) abort();
  delete static_cast<Domain*>(pd);
  return 0;
}

EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* memory, size_t nbytes, uint64_t address,
                                unsigned access) {
  auto start = reinterpret_cast<uintptr_t>(memory);
  uint64_t in_page = start % getpagesize();
  auto populates = [&](int how) {
    return madvise(static_cast<char*>(memory) - in_page, in_page + nbytes, how) == 0;
  };
  // Pinning gives private memory pages of its own, even for reading.
  if (populates(MADV_POPULATE_WRITE) ||
      (!(access & IBV_ACCESS_LOCAL_WRITE) && populates(MADV_POPULATE_READ)))
    return add_region(pd, memory, nbytes, address, access);
  if (!setting("DOUBLE_PEERMEM", 0)) return failing<ibv_mr>(EFAULT);
  return add_device_memory(pd, start, nbytes, address, access);
}

EXPORT ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t nbytes, uint64_t address,
                                 int fd, int access) {
  if (setting("DOUBLE_PEERMEM", 0)) return failing<ibv_mr>(EOPNOTSUPP);
  return add_file(pd, fd, offset, nbytes, address, access);
}

EXPORT int ibv_dereg_mr(ibv_mr* mr) {
  auto* region = static_cast<Region*>(mr);
  std::lock_guard lock(table_mutex);
  tables.regions[region->lkey >> 8].serial = 0;
  --static_cast<Domain*>(region->pd)->users;
  if (region->mapping) munmap(region->mapping, region->mapped_bytes);
  delete region;
  return 0;
}

EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  return fd < 0 ? nullptr : new Channel{{context, fd}};
}

EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  if (static_cast<Channel*>(channel)->completions) abort();
  close(channel->fd);
  delete static_cast<Channel*>(channel);
  return 0;
}

EXPORT ibv_cq* ibv_create_cq(ibv_context* context, int size, void*, ibv_comp_channel* channel,
                             int) {
  auto* completions = static_cast<Channel*>(channel)->completions = new Completions();
  completions->context = context;
  completions->channel = channel;
  completions->cqe = size;
  return completions;
}

// The library would wait for ever for the missing acknowledgement.
EXPORT int ibv_destroy_cq(ibv_cq* cq) {
  if (static_cast<Completions*>(cq)->unacknowledged != 0) abort();
  delete std::exchange(static_cast<Channel*>(cq->channel)->completions, nullptr);
  return 0;
}

EXPORT int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void**) {
  eventfd_t one;
  if (eventfd_read(channel->fd, &one) != 0) return -1;
  ++static_cast<Completions*>(*cq = static_cast<Channel*>(channel)->completions)->unacknowledged;
  return 0;
}

EXPORT void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
  static_cast<Completions*>(cq)->unacknowledged -= count;
}

EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  if (init->qp_type != IBV_QPT_RC || !init->sq_sig_all) return failing<ibv_qp>(EINVAL);
  auto* queue = new Queue();
  queue->context = pd->context;
  queue->pd = pd;
  queue->send_cq = init->send_cq;
  queue->depth = init->cap.max_send_wr;
  ++static_cast<Domain*>(pd)->users;
  std::lock_guard lock(table_mutex);
  do {
    queue->qp_num = ++last_serial % 0xffffff + 1;
  } while (queue->slot().number != 0);
  queue->slot() = {static_cast<Domain*>(pd)->serial, queue->qp_num, 0, IBV_QPS_RESET};
  queue->port = std::thread(&Queue::run, queue);
  return queue;
}

EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* wanted, int which) {
  auto& queue = *static_cast<Queue*>(qp);
  std::lock_guard lock(queue.mutex);
  QueueSlot& slot = queue.slot();
  if (wanted->qp_state == IBV_QPS_INIT) {
    if (which != kToInit || wanted->port_num != 1 ||
        wanted->qp_access_flags != IBV_ACCESS_REMOTE_READ)
      return EINVAL;
  } else if (wanted->qp_state == IBV_QPS_RTR) {
    if (which != kToReadyToReceive || !wanted->ah_attr.is_global) return EINVAL;
    if (wanted->ah_attr.grh.sgid_index != kGids - 1) return ENETUNREACH;
    std::memcpy(&queue.peer, &wanted->ah_attr.grh.dgid, sizeof queue.peer);
    slot.peer = wanted->dest_qp_num;
    slot.first_packet = wanted->rq_psn;
  } else if (wanted->qp_state == IBV_QPS_RTS) {
    if (which != kToReadyToSend) return EINVAL;
    queue.first_packet = wanted->sq_psn;
    queue.patience = (wanted->retry_cnt + 1) * 4096ns * (1 << wanted->timeout);
  }
  if (wanted->qp_state != IBV_QPS_ERR && wanted->qp_state != slot.state + 1) return EINVAL;
  slot.state = wanted->qp_state;
  queue.changed.notify_one();
  return 0;
}

EXPORT int ibv_destroy_qp(ibv_qp* qp) {
  auto* queue = static_cast<Queue*>(qp);
  {
    std::lock_guard lock(queue->mutex);
    queue->ended = true;
    queue->changed.notify_one();
  }
  queue->port.join();
  std::lock_guard lock(table_mutex);
  queue->slot() = {};
  --static_cast<Domain*>(queue->pd)->users;
  delete queue;
  return 0;
}
