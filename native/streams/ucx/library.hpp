#pragma once

// The part of libucp's stable ABI that we call. It is declared here, and loaded at run time, so
// that tensorferry builds and imports without UCX. Version 1.10 and later have all of it.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

namespace ferry::ucx {

using Result = int8_t;
inline constexpr Result kOk = 0;
inline constexpr Result kInProgress = 1;
inline constexpr Result kBusy = -15;
inline constexpr Result kNoSharedSegment = -17;

inline constexpr int kHostMemory = 0;
inline constexpr int kCudaMemory = 1;

// Calls that start work return null, a request, or a negative `Result` in place of a pointer.
inline Result result_of(void* request) {
  auto value = reinterpret_cast<intptr_t>(request);
  return value <= 0 && value >= -100 ? static_cast<Result>(value) : kInProgress;
}

// UCX reads only the fields that `mask` names, so the others are left as zeros.
struct ContextParams {
  uint64_t mask = 1 << 0 | 1 << 5;      // features, workers_shared
  uint64_t features = 1 << 0 | 1 << 4;  // tag, wakeup
  uint64_t unused[4] = {};
  int workers_shared = 1;
  uint64_t later_fields[8] = {};
};

struct WorkerParams {
  uint64_t mask = 1 << 0;  // thread_mode
  int thread_mode = 1;     // serialized
  uint64_t later_fields[32] = {};
};

struct EndpointParams {
  uint64_t mask = 1 << 0 | 1 << 1 | 1 << 2;  // address, error_mode, on_error
  const void* address = nullptr;
  int error_mode = 1;  // Report a lost peer, where the default is to abort.
  void (*on_error)(void* argument, void* endpoint, Result result) = nullptr;
  void* argument = nullptr;
  uint64_t later_fields[16] = {};
};

struct RequestParams {
  static constexpr uint32_t kHasFlags = 1 << 4;
  static constexpr uint32_t kHasMemoryType = 1 << 6;
  static constexpr uint32_t kAlwaysRequest = 1 << 16;
  static constexpr uint32_t kForceClose = 1 << 0;

  uint32_t mask = 0;
  uint32_t flags = 0;
  uint64_t unused[5] = {};
  int memory_type = kHostMemory;
  uint64_t later_fields[16] = {};
};

struct ContextFacts {
  uint64_t mask = 1 << 2;  // memory_types
  uint64_t unused[2] = {};
  uint64_t memory_types = 0;
  uint64_t later_fields[16] = {};
};

struct Received {
  uint64_t tag;
  size_t length;
};

struct Library {
  void* handle;
  void (*get_version)(unsigned* major, unsigned* minor, unsigned* release);
  Result (*config_read)(const char* prefix, const char* file, void** config);
  Result (*config_modify)(void* config, const char* name, const char* value);
  void (*config_release)(void* config);
  Result (*init_version)(unsigned major, unsigned minor, const ContextParams*, const void* config,
                         void** context);
  Result (*context_query)(void* context, ContextFacts*);
  void (*context_print_info)(void* context, FILE*);
  void (*cleanup)(void* context);
  Result (*worker_create)(void* context, const WorkerParams*, void** worker);
  void (*worker_destroy)(void* worker);
  Result (*worker_get_address)(void* worker, void** address, size_t* length);
  void (*worker_release_address)(void* worker, void* address);
  Result (*worker_get_efd)(void* worker, int* fd);
  Result (*worker_arm)(void* worker);
  unsigned (*worker_progress)(void* worker);
  Result (*ep_create)(void* worker, const EndpointParams*, void** endpoint);
  void* (*ep_close_nbx)(void* endpoint, const RequestParams*);
  void* (*tag_send_sync_nbx)(void* endpoint, const void* data, size_t length, uint64_t tag,
                             const RequestParams*);
  void* (*tag_recv_nbx)(void* worker, void* data, size_t length, uint64_t tag, uint64_t tag_mask,
                        const RequestParams*);
  Result (*tag_recv_request_test)(void* request, Received*);
  Result (*request_check_status)(void* request);
  void (*request_cancel)(void* worker, void* request);
  void (*request_free)(void* request);
  const char* (*status_string)(Result);
};

// Does nothing if this process has loaded UCX already.
void load(const std::string& path);
const Library& library();
// UCX counts as in use while the result lives. Throws in a child that was forked during such a use.
std::shared_ptr<void> use();

}  // namespace ferry::ucx
