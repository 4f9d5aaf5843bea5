// The real libucp, made to support the memory of the double of libcuda. A device address that is
// given as host memory reaches the real library, and crashes it.

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <atomic>
#include <cstdlib>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

std::atomic<long> device_sends{0}, device_receives{0};

template <class Function>
Function* from_cuda(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name));
}

void* on_host(const void* data, size_t nbytes, ucp_request_param_t& params,
              std::atomic<long>& count) {
  if (params.memory_type != UCS_MEMORY_TYPE_CUDA) return const_cast<void*>(data);
  // UCX copies in the calling thread's context.
  if (int device; from_cuda<int(int*)>("cuCtxGetDevice")(&device) != 0) std::abort();
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  ++count;
  return from_cuda<void*(const void*, size_t)>("double_bytes_at")(data, nbytes);
}

}  // namespace

EXPORT ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t* facts) {
  ucs_status_t status = REAL(ucp_context_query)(context, facts);
  if (facts->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES)
    facts->memory_types |= 1 << UCS_MEMORY_TYPE_CUDA;
  return status;
}

EXPORT ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h endpoint, const void* data, size_t nbytes,
                                              ucp_tag_t tag, const ucp_request_param_t* given) {
  ucp_request_param_t params = *given;
  data = on_host(data, nbytes, params, device_sends);
  return REAL(ucp_tag_send_sync_nbx)(endpoint, data, nbytes, tag, &params);
}

EXPORT ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void* data, size_t nbytes,
                                         ucp_tag_t tag, ucp_tag_t mask,
                                         const ucp_request_param_t* given) {
  ucp_request_param_t params = *given;
  data = on_host(data, nbytes, params, device_receives);
  return REAL(ucp_tag_recv_nbx)(worker, data, nbytes, tag, mask, &params);
}

EXPORT long double_device_sends() { return device_sends; }

EXPORT long double_device_receives() { return device_receives; }
