// A double of libhccl, written from its documentation, on top of the double of libascendcl. Ranks
// pass their data through files. A result lands only once its stream has run.

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

extern "C" {
char* double_bytes_at(uintptr_t address, size_t nbytes);
void double_hold(void* stream, int device, int held);
int aclrtGetDevice(int32_t* device);
int aclrtMallocHost(void** memory, size_t nbytes);
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t nbytes, int kind,
                     void* stream);
}

namespace {

constexpr int kParameter = 1, kNull = 2, kUnsupported = 5, kTimeout = 9;
constexpr int kInt32 = 2, kFloat32 = 4, kUint8 = 7, kBfloat16 = 11;
constexpr int kProduct = 1;

struct Bfloat16 {
  // Rounds to the nearest, and a tie to the even one.
  Bfloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct RootInfo {
  char folder[4104];
  uint32_t seal;
};
constexpr uint32_t kSeal = 0x5ea1;

struct Comm {
  std::string folder;
  uint32_t size, rank;
  int32_t device = 0;
  int calls = 0;
};

using Bytes = std::string;

std::map<std::string, long> counts;
std::map<std::string, int> faults;

int enter(const char* call) { return ++counts[call], faults[call]; }

size_t size_of(int type) {
  return type == kUint8 ? 1 : type == kBfloat16 ? 2 : type == kInt32 || type == kFloat32 ? 4 : 0;
}

// The library has no product of bfloat16, and reduces no unsigned type.
bool can_reduce(int type, int op) {
  return type != kUint8 && (type != kBfloat16 || op != kProduct);
}

// Every rank's bytes, or none if one never comes.
std::vector<Bytes> share(Comm& comm, const Bytes& own) {
  std::string prefix = comm.folder + "/" + std::to_string(comm.calls++) + "-";
  std::string path = prefix + std::to_string(comm.rank);
  std::ofstream(path + ".new") << own;
  std::filesystem::rename(path + ".new", path);
  std::vector<Bytes> all;
  for (uint32_t rank = 0; rank < comm.size; ++rank) {
    path = prefix + std::to_string(rank);
    for (int tries = 0; !std::filesystem::exists(path); usleep(1000)) {
      if (++tries == 30'000) return {};
    }
    Bytes& theirs = all.emplace_back(std::filesystem::file_size(path), '\0');
    std::ifstream(path).read(theirs.data(), theirs.size());
  }
  return all;
}

template <class T>
Bytes fold(std::vector<Bytes>& all, int op) {
  T* total = reinterpret_cast<T*>(all[0].data());
  for (size_t rank = 1; rank < all.size(); ++rank) {
    for (size_t i = 0; i < all[0].size() / sizeof(T); ++i) {
      T a = total[i], b = reinterpret_cast<T*>(all[rank].data())[i];
      total[i] = op == 0          ? T(a + b)
                 : op == kProduct ? T(a * b)
                 : op == 2        ? std::max(a, b)
                                  : std::min(a, b);
    }
  }
  return all[0];
}

Bytes reduce(std::vector<Bytes>& all, int type, int op) {
  if (type == kBfloat16) return fold<Bfloat16>(all, op);
  return type == kFloat32 ? fold<float>(all, op) : fold<int32_t>(all, op);
}

int run(const char* call, void* from, void* to, uint64_t count, int type, Comm* comm, void* stream,
        auto result) {
  if (comm == nullptr || stream == nullptr) return kNull;
  if (size_of(type) == 0) return kUnsupported;
  int32_t device = -1;
  size_t nbytes = count * size_of(type);
  const char* own = double_bytes_at(reinterpret_cast<uintptr_t>(from), nbytes);
  if (aclrtGetDevice(&device) != 0 || device != comm->device || own == nullptr) return kParameter;
  std::vector<Bytes> all = share(*comm, Bytes(own, nbytes));
  if (all.empty()) return kTimeout;
  if (int fault = enter(call)) return fault;
  if (faults["stall"]) double_hold(stream, device, 1);
  Bytes bytes = result(all);
  if (bytes.empty()) return 0;
  void* pinned = nullptr;
  aclrtMallocHost(&pinned, bytes.size());
  std::memcpy(pinned, bytes.data(), bytes.size());
  return aclrtMemcpyAsync(to, bytes.size(), pinned, bytes.size(), 1, stream) ? kParameter : 0;
}

}  // namespace

EXPORT int HcclGetRootInfo(RootInfo* info) {
  if (int fault = enter(__func__)) return fault;
  std::string folder = std::filesystem::temp_directory_path() / "hccl-XXXXXX";
  std::strcpy(info->folder, mkdtemp(folder.data()));
  return info->seal = kSeal, 0;
}

EXPORT int HcclCommInitRootInfo(uint32_t size, const RootInfo* info, uint32_t rank, Comm** comm) {
  Comm made{info->folder, size, rank};
  if (info->seal != kSeal || rank >= size || aclrtGetDevice(&made.device) != 0) return kParameter;
  if (share(made, "").empty()) return kTimeout;
  if (int fault = enter(__func__)) return fault;
  return *comm = new Comm(made), 0;
}

EXPORT int HcclCommDestroy(Comm* comm) { return delete comm, enter(__func__); }

EXPORT int HcclGetCommAsyncError(Comm*, int* result) { return *result = faults["async"], 0; }

EXPORT int HcclAllReduce(void* from, void* to, uint64_t count, int type, int op, Comm* comm,
                         void* stream) {
  if (!can_reduce(type, op)) return kUnsupported;
  return run(__func__, from, to, count, type, comm, stream,
             [&](auto& all) { return reduce(all, type, op); });
}

EXPORT int HcclReduce(void* from, void* to, uint64_t count, int type, int op, uint32_t root,
                      Comm* comm, void* stream) {
  if (!can_reduce(type, op)) return kUnsupported;
  return run(__func__, from, to, count, type, comm, stream,
             [&](auto& all) { return comm->rank == root ? reduce(all, type, op) : ""; });
}

EXPORT int HcclReduceScatter(void* from, void* to, uint64_t count, int type, int op, Comm* comm,
                             void* stream) {
  if (!can_reduce(type, op)) return kUnsupported;
  size_t nbytes = count * size_of(type);
  return run(__func__, from, to, count * comm->size, type, comm, stream,
             [&](auto& all) { return reduce(all, type, op).substr(comm->rank * nbytes, nbytes); });
}

EXPORT int HcclBroadcast(void* buffer, uint64_t count, int type, uint32_t root, Comm* comm,
                         void* stream) {
  return run(__func__, buffer, buffer, count, type, comm, stream,
             [&](auto& all) { return all.at(root); });
}

EXPORT int HcclAllGather(void* from, void* to, uint64_t count, int type, Comm* comm, void* stream) {
  return run(__func__, from, to, count, type, comm, stream, [&](auto& all) {
    Bytes joined;
    for (const Bytes& part : all) joined += part;
    return joined;
  });
}

// These two are modelled for communicators of two ranks.

EXPORT int HcclSend(void* buffer, uint64_t count, int type, uint32_t peer, Comm* comm,
                    void* stream) {
  if (peer != 1 - comm->rank) return kParameter;
  return run(__func__, buffer, nullptr, count, type, comm, stream, [](auto&) { return Bytes(); });
}

EXPORT int HcclRecv(void* buffer, uint64_t count, int type, uint32_t peer, Comm* comm,
                    void* stream) {
  if (peer != 1 - comm->rank) return kParameter;
  return run(__func__, buffer, buffer, count, type, comm, stream,
             [&](auto& all) { return all[peer]; });
}

// The tests' controls. Beside the calls, "async" plants a late error and "stall" holds the stream.

EXPORT long hccl_double_count(const char* call) { return counts[call]; }

EXPORT void hccl_double_fail(const char* what, int result) { faults[what] = result; }
