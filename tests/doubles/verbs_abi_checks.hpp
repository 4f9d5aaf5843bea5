#pragma once

// Our declarations of libibverbs' interface against its real header.

#include <infiniband/verbs.h>

#include "streams/rdma/verbs_abi.hpp"

namespace ours = ferry::verbs;

constexpr int kToInit = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kToReadyToReceive = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kToReadyToSend = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                               IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;

#define EQUAL(our, their) static_assert(static_cast<long>(ours::our) == their)
#define AT(Our, our, Their, their) static_assert(offsetof(ours::Our, our) == offsetof(Their, their))
#define SAME(Our, Their, member) AT(Our, member, Their, member)
#define SIZED(Our, Their) static_assert(sizeof(ours::Our) == sizeof(Their))

EQUAL(kToInit, kToInit);
EQUAL(kToReadyToReceive, kToReadyToReceive);
EQUAL(kToReadyToSend, kToReadyToSend);
EQUAL(kToError, IBV_QP_STATE);
EQUAL(kInfiniBandTransport, IBV_TRANSPORT_IB);
EQUAL(kPortActive, IBV_PORT_ACTIVE);
EQUAL(kEthernet, IBV_LINK_LAYER_ETHERNET);
EQUAL(kRoceV2, IBV_GID_TYPE_ROCE_V2);
EQUAL(kForkUnsafe, IBV_FORK_DISABLED);
EQUAL(kLocalWrite, IBV_ACCESS_LOCAL_WRITE);
EQUAL(kRemoteRead, IBV_ACCESS_REMOTE_READ);
EQUAL(kRelaxedOrdering, IBV_ACCESS_RELAXED_ORDERING);
EQUAL(kReliableConnected, IBV_QPT_RC);
EQUAL(kInit, IBV_QPS_INIT);
EQUAL(kReadyToReceive, IBV_QPS_RTR);
EQUAL(kReadyToSend, IBV_QPS_RTS);
EQUAL(kError, IBV_QPS_ERR);
EQUAL(kRdmaRead, IBV_WR_RDMA_READ);
EQUAL(kSuccess, IBV_WC_SUCCESS);
EQUAL(kFlushed, IBV_WC_WR_FLUSH_ERR);
EQUAL(kRemoteAccessError, IBV_WC_REM_ACCESS_ERR);

SIZED(Nic, ibv_device);
SAME(Nic, ibv_device, transport_type);
SAME(Nic, ibv_device, name);
SAME(Nic, ibv_device, ibdev_path);
SIZED(Sge, ibv_sge);
SAME(Sge, ibv_sge, addr);
SAME(Sge, ibv_sge, length);
SAME(Sge, ibv_sge, lkey);
SIZED(SendWr, ibv_send_wr);
SAME(SendWr, ibv_send_wr, wr_id);
SAME(SendWr, ibv_send_wr, next);
SAME(SendWr, ibv_send_wr, sg_list);
SAME(SendWr, ibv_send_wr, num_sge);
SAME(SendWr, ibv_send_wr, opcode);
SAME(SendWr, ibv_send_wr, send_flags);
SIZED(Wc, ibv_wc);
SAME(Wc, ibv_wc, wr_id);
SAME(Wc, ibv_wc, status);
SAME(Channel, ibv_comp_channel, fd);
SAME(Cq, ibv_cq, context);
SAME(Qp, ibv_qp, context);
SAME(Qp, ibv_qp, qp_num);
SAME(Context, ibv_context, device);
SAME(Context, ibv_context, cmd_fd);
SAME(Context, ibv_context, async_fd);
SAME(Mr, ibv_mr, lkey);
SAME(Mr, ibv_mr, rkey);
SIZED(NicAttributes, ibv_device_attr);
SAME(NicAttributes, ibv_device_attr, max_qp_rd_atom);
SAME(NicAttributes, ibv_device_attr, max_qp_init_rd_atom);
SAME(NicAttributes, ibv_device_attr, phys_port_cnt);
SAME(PortAttributes, ibv_port_attr, state);
SAME(PortAttributes, ibv_port_attr, active_mtu);
SAME(PortAttributes, ibv_port_attr, lid);
SAME(PortAttributes, ibv_port_attr, link_layer);
SIZED(GidEntry, ibv_gid_entry);
SAME(GidEntry, ibv_gid_entry, gid);
SAME(GidEntry, ibv_gid_entry, gid_index);
SAME(GidEntry, ibv_gid_entry, port_num);
SAME(GidEntry, ibv_gid_entry, gid_type);
SIZED(QpInit, ibv_qp_init_attr);
SAME(QpInit, ibv_qp_init_attr, send_cq);
SAME(QpInit, ibv_qp_init_attr, recv_cq);
SAME(QpInit, ibv_qp_init_attr, cap);
SAME(QpInit, ibv_qp_init_attr, qp_type);
SAME(QpInit, ibv_qp_init_attr, sq_sig_all);
SIZED(Route, ibv_ah_attr);
SAME(Route, ibv_ah_attr, dlid);
SAME(Route, ibv_ah_attr, is_global);
SAME(Route, ibv_ah_attr, port_num);
SIZED(QpAttributes, ibv_qp_attr);
SAME(QpAttributes, ibv_qp_attr, qp_state);
SAME(QpAttributes, ibv_qp_attr, path_mtu);
SAME(QpAttributes, ibv_qp_attr, rq_psn);
SAME(QpAttributes, ibv_qp_attr, sq_psn);
SAME(QpAttributes, ibv_qp_attr, dest_qp_num);
SAME(QpAttributes, ibv_qp_attr, qp_access_flags);
SAME(QpAttributes, ibv_qp_attr, ah_attr);
SAME(QpAttributes, ibv_qp_attr, pkey_index);
SAME(QpAttributes, ibv_qp_attr, max_rd_atomic);
SAME(QpAttributes, ibv_qp_attr, max_dest_rd_atomic);
SAME(QpAttributes, ibv_qp_attr, min_rnr_timer);
SAME(QpAttributes, ibv_qp_attr, port_num);
SAME(QpAttributes, ibv_qp_attr, timeout);
SAME(QpAttributes, ibv_qp_attr, retry_cnt);
// Later releases add to the end of this one.
static_assert(sizeof(ours::PortAttributes) >= sizeof(ibv_port_attr));
AT(Context, poll_cq, ibv_context, ops.poll_cq);
AT(Context, req_notify_cq, ibv_context, ops.req_notify_cq);
AT(Context, post_send, ibv_context, ops.post_send);
AT(SendWr, remote_addr, ibv_send_wr, wr.rdma.remote_addr);
AT(SendWr, rkey, ibv_send_wr, wr.rdma.rkey);
AT(Route, dgid, ibv_ah_attr, grh.dgid);
AT(Route, sgid_index, ibv_ah_attr, grh.sgid_index);
AT(Route, hop_limit, ibv_ah_attr, grh.hop_limit);
AT(Route, traffic_class, ibv_ah_attr, grh.traffic_class);
