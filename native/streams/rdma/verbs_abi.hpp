#pragma once

// The part of libibverbs' interface that we use, so that building needs no header of rdma-core.
// tests/doubles/verbs_abi_checks.hpp checks it against the real header.

#include <array>
#include <cstddef>
#include <cstdint>

namespace ferry::verbs {

using Gid = std::array<uint8_t, 16>;

inline constexpr int kInfiniBandTransport = 0;  // RoCE has it too.
inline constexpr int kPortActive = 4;
inline constexpr uint8_t kEthernet = 2;
inline constexpr uint32_t kRoceV2 = 2;
inline constexpr int kForkUnsafe = 0;

inline constexpr unsigned kLocalWrite = 1;
inline constexpr unsigned kRemoteRead = 4;
inline constexpr unsigned kRelaxedOrdering = 1 << 20;

inline constexpr int kReliableConnected = 2;
enum QpState : int { kInit = 1, kReadyToReceive = 2, kReadyToSend = 3, kError = 6 };
// The attributes that the step to each state takes.
inline constexpr int kToInit = 0x39;
inline constexpr int kToReadyToReceive = 0x129181;
inline constexpr int kToReadyToSend = 0x12e01;
inline constexpr int kToError = 1;

inline constexpr int kRdmaRead = 4;
inline constexpr int kSuccess = 0;
inline constexpr int kFlushed = 5;
inline constexpr int kRemoteAccessError = 10;

struct Pd;

struct Nic {
  void* unused[2];
  int node_type, transport_type;
  char name[64], dev_name[64], dev_path[256], ibdev_path[256];
};

struct Sge {
  uint64_t addr;
  uint32_t length, lkey;
};

struct SendWr {
  uint64_t wr_id;
  SendWr* next;
  Sge* sg_list;
  int num_sge, opcode;
  unsigned send_flags, imm_data;
  uint64_t remote_addr;
  uint32_t rkey;
  uint32_t unused[19];
};

struct Wc {
  uint64_t wr_id;
  int status;
  uint32_t unused[9];
};

struct Context;

struct Channel {
  Context* context;
  int fd;
};

struct Cq {
  Context* context;
};

struct Qp {
  Context* context;
  void* unused[5];
  uint32_t handle, qp_num;
};

// The header's inline functions call through this table.
struct Context {
  Nic* device;
  void* before_poll[11];
  int (*poll_cq)(Cq*, int, Wc*);
  int (*req_notify_cq)(Cq*, int);
  void* before_post[12];
  int (*post_send)(Qp*, SendWr*, SendWr**);
  void* after_post[6];
  int cmd_fd, async_fd;
};

struct Mr {
  void* unused[4];
  uint32_t handle, lkey, rkey;
};

struct NicAttributes {
  uint64_t before[18];
  int max_qp_rd_atom, unused[2], max_qp_init_rd_atom;
  uint8_t after[67];
  uint8_t phys_port_cnt;
};

struct PortAttributes {
  int state, max_mtu, active_mtu, gid_tbl_len;
  uint32_t unused[4];
  uint16_t pkey_tbl_len, lid, sm_lid;
  uint8_t before_link_layer[8];
  uint8_t link_layer;
  uint8_t after[17];
};

struct GidEntry {
  alignas(8) Gid gid;
  uint32_t gid_index, port_num, gid_type, ndev_ifindex;
};

struct QpCapacity {
  uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
};

struct QpInit {
  void* qp_context;
  Cq *send_cq, *recv_cq;
  void* srq;
  QpCapacity cap;
  int qp_type, sq_sig_all;
};

struct Route {
  alignas(8) Gid dgid;
  uint32_t flow_label;
  uint8_t sgid_index, hop_limit, traffic_class, padding;
  uint16_t dlid;
  uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

struct QpAttributes {
  int qp_state, cur_qp_state, path_mtu, path_mig_state;
  uint32_t qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags;
  QpCapacity cap;
  Route ah_attr, alt_ah_attr;
  uint16_t pkey_index, alt_pkey_index;
  uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer;
  uint8_t port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
  uint32_t rate_limit;
};

#define FERRY_VERBS_CALLS(X)                                                   \
  X(ibv_get_device_list, Nic**(int*))                                          \
  X(ibv_free_device_list, void(Nic**))                                         \
  X(ibv_is_fork_initialized, int())                                            \
  X(ibv_open_device, Context*(Nic*))                                           \
  X(ibv_close_device, int(Context*))                                           \
  X(ibv_query_device, int(Context*, NicAttributes*))                           \
  X(ibv_query_port, int(Context*, uint8_t, PortAttributes*))                   \
  X(_ibv_query_gid_table, long(Context*, GidEntry*, size_t, uint32_t, size_t)) \
  X(ibv_alloc_pd, Pd*(Context*))                                               \
  X(ibv_dealloc_pd, int(Pd*))                                                  \
  X(ibv_reg_mr_iova2, Mr*(Pd*, void*, size_t, uint64_t, unsigned))             \
  X(ibv_reg_dmabuf_mr, Mr*(Pd*, uint64_t, size_t, uint64_t, int, int))         \
  X(ibv_dereg_mr, int(Mr*))                                                    \
  X(ibv_create_comp_channel, Channel*(Context*))                               \
  X(ibv_destroy_comp_channel, int(Channel*))                                   \
  X(ibv_create_cq, Cq*(Context*, int, void*, Channel*, int))                   \
  X(ibv_destroy_cq, int(Cq*))                                                  \
  X(ibv_get_cq_event, int(Channel*, Cq**, void**))                             \
  X(ibv_ack_cq_events, void(Cq*, unsigned))                                    \
  X(ibv_create_qp, Qp*(Pd*, QpInit*))                                          \
  X(ibv_modify_qp, int(Qp*, QpAttributes*, int))                               \
  X(ibv_destroy_qp, int(Qp*))                                                  \
  X(ibv_wc_status_str, const char*(int))

}  // namespace ferry::verbs
