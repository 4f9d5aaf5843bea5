// Compiles only if native/streams/ucx/library.hpp agrees with UCX's headers. test_ucx_abi.py
// appends the checks of the functions, and of wire mode's declarations.

#include <netinet/in.h>
#include <ucp/api/ucp.h>

#include <array>
#include <cstdio>
#include <type_traits>

#include "streams/ucx/library.hpp"

using namespace ferry::ucx;

template <class T>
constexpr size_t kWidth = sizeof(T);
template <>
constexpr size_t kWidth<void> = 0;

// Ours and UCX's signatures hold only integers and pointers, so their widths decide the call.
template <class Returned, class... Arguments>
constexpr auto widths(Returned (*)(Arguments...)) {
  return std::array{kWidth<Returned>, kWidth<Arguments>...};
}
#define WIDTHS(Pointer) widths(static_cast<Pointer>(nullptr))

// UCX passes some callbacks more arguments than we take.
template <size_t n, size_t m>
constexpr bool starts_with(std::array<size_t, n> whole, std::array<size_t, m> start) {
  for (size_t i = 0; i < m; ++i) {
    if (i >= n || whole[i] != start[i]) return false;
  }
  return true;
}

#define FIELD(Ours, ours, Theirs, theirs)                           \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(std::declval<Theirs>().theirs))

static_assert(sizeof(Result) == sizeof(ucs_status_t));
static_assert(kOk == UCS_OK && kInProgress == UCS_INPROGRESS && kBusy == UCS_ERR_BUSY);
static_assert(kNoSharedSegment == UCS_ERR_SHMEM_SEGMENT);
static_assert(UCS_ERR_LAST == -100, "see result_of");
static_assert(kHostMemory == UCS_MEMORY_TYPE_HOST && kCudaMemory == UCS_MEMORY_TYPE_CUDA);

static_assert(sizeof(ContextParams) >= sizeof(ucp_params_t));
FIELD(ContextParams, mask, ucp_params_t, field_mask);
FIELD(ContextParams, features, ucp_params_t, features);
FIELD(ContextParams, workers_shared, ucp_params_t, mt_workers_shared);
static_assert(ContextParams{}.mask ==
              (UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED));
static_assert(ContextParams{}.features == (UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP));

static_assert(sizeof(WorkerParams) >= sizeof(ucp_worker_params_t));
FIELD(WorkerParams, mask, ucp_worker_params_t, field_mask);
FIELD(WorkerParams, thread_mode, ucp_worker_params_t, thread_mode);
static_assert(WorkerParams{}.mask == UCP_WORKER_PARAM_FIELD_THREAD_MODE);
static_assert(WorkerParams{}.thread_mode == UCS_THREAD_MODE_SERIALIZED);

static_assert(sizeof(EndpointParams) >= sizeof(ucp_ep_params_t));
FIELD(EndpointParams, mask, ucp_ep_params_t, field_mask);
FIELD(EndpointParams, address, ucp_ep_params_t, address);
FIELD(EndpointParams, error_mode, ucp_ep_params_t, err_mode);
FIELD(EndpointParams, on_error, ucp_ep_params_t, err_handler.cb);
FIELD(EndpointParams, argument, ucp_ep_params_t, err_handler.arg);
static_assert(WIDTHS(decltype(EndpointParams::on_error)) == WIDTHS(ucp_err_handler_cb_t));
static_assert(EndpointParams{}.mask ==
              (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
               UCP_EP_PARAM_FIELD_ERR_HANDLER));
static_assert(EndpointParams{}.error_mode == UCP_ERR_HANDLING_MODE_PEER);

static_assert(sizeof(RequestParams) >= sizeof(ucp_request_param_t));
FIELD(RequestParams, mask, ucp_request_param_t, op_attr_mask);
FIELD(RequestParams, flags, ucp_request_param_t, flags);
FIELD(RequestParams, memory_type, ucp_request_param_t, memory_type);
static_assert(RequestParams::kHasFlags == UCP_OP_ATTR_FIELD_FLAGS);
static_assert(RequestParams::kHasMemoryType == UCP_OP_ATTR_FIELD_MEMORY_TYPE);
static_assert(RequestParams::kAlwaysRequest == UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
static_assert(RequestParams::kForceClose == UCP_EP_CLOSE_FLAG_FORCE);

static_assert(sizeof(ContextFacts) >= sizeof(ucp_context_attr_t));
FIELD(ContextFacts, mask, ucp_context_attr_t, field_mask);
FIELD(ContextFacts, memory_types, ucp_context_attr_t, memory_types);
static_assert(ContextFacts{}.mask == UCP_ATTR_FIELD_MEMORY_TYPES);

static_assert(sizeof(Received) == sizeof(ucp_tag_recv_info_t));
FIELD(Received, tag, ucp_tag_recv_info_t, sender_tag);
FIELD(Received, length, ucp_tag_recv_info_t, length);
