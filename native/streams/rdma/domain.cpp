#include "streams/rdma/domain.hpp"

#include <fcntl.h>

#include <bit>

#include "base/secrets.hpp"

namespace ferry::rdma {
namespace {

// A read that gets no answer fails after about a second: 4.096 µs << 15, seven times. Soft-RoCE
// takes seven retries for no limit.
constexpr uint8_t kAckTimeout = 15;
constexpr uint8_t kRetries = 6;

Series& series_of(Metrics& metrics, const char* operation, const Port& port) {
  return metrics.series({operation, "rdma", port.name});
}

}  // namespace

Domain::Domain(Port port, Metrics& metrics)
    : direct(series_of(metrics, "nic_direct", port)),
      staged(series_of(metrics, "nic_staged", port)),
      posts(series_of(metrics, "nic_post", port)),
      port_(std::move(port)) {
  const verbs::Library& ibv = verbs::library();
  verbs::Context* context = port_.nic->context();
  if (pd_.reset(ibv.ibv_alloc_pd(context)); !pd_) verbs::fail("ibv_alloc_pd");
  UniqueFd::ForkLock no_fork;
  if (channel_.reset(ibv.ibv_create_comp_channel(context)); !channel_)
    verbs::fail("ibv_create_comp_channel");
  // Every port of the peer may be paired with this one.
  cq_.reset(ibv.ibv_create_cq(context, kMaxPorts * kQueueDepth - 1, nullptr, channel_.get(), 0));
  if (!cq_) verbs::fail("ibv_create_cq");
  fd_ = no_fork.adopt(channel_->fd);
  fcntl(fd(), F_SETFL, O_NONBLOCK);
}

Domain::~Domain() {
  cq_.reset();
  UniqueFd::ForkLock no_fork;
  fd_.release();
  channel_.reset();
}

void Domain::arm() { cq()->context->req_notify_cq(cq(), 0); }

void Domain::take_events() {
  verbs::Cq* fired;
  void* unused;
  while (verbs::library().ibv_get_cq_event(channel_.get(), &fired, &unused) == 0)
    verbs::library().ibv_ack_cq_events(fired, 1);
}

std::span<verbs::Wc> Domain::poll(std::span<verbs::Wc> room) {
  return room.first(std::max(cq()->context->poll_cq(cq(), room.size(), room.data()), 0));
}

QueuePair::QueuePair(std::shared_ptr<Domain> domain)
    : domain_(std::move(domain)),
      qp_(nullptr, [](verbs::Qp* qp) { verbs::library().ibv_destroy_qp(qp); }) {
  verbs::QpInit init{.send_cq = domain_->cq(),
                     .recv_cq = domain_->cq(),
                     .cap = {kQueueDepth, 1, 1, 1, 0},
                     .qp_type = verbs::kReliableConnected,
                     .sq_sig_all = 1};
  if (qp_.reset(verbs::library().ibv_create_qp(domain_->pd(), &init)); !qp_)
    verbs::fail("ibv_create_qp");
  // A random first number keeps the late packets of an earlier queue pair out.
  address_ = {qp_->qp_num, std::bit_cast<std::array<uint32_t, 4>>(random_token())[0] & 0xffffff};
  modify({.qp_state = verbs::kInit,
          .qp_access_flags = verbs::kRemoteRead,
          .port_num = domain_->port().number},
         verbs::kToInit);
}

QueuePair::~QueuePair() {
  attempt([this] { modify({.qp_state = verbs::kError}, verbs::kToError); });
}

void QueuePair::modify(verbs::QpAttributes attributes, int which) {
  if (int failed = verbs::library().ibv_modify_qp(qp_.get(), &attributes, which))
    verbs::fail("ibv_modify_qp", failed);
}

void QueuePair::connect(const PortAddress& theirs, Address peer, uint8_t traffic_class) {
  const Port& port = domain_->port();
  uint8_t depth = std::min(port.address.read_depth, theirs.read_depth);
  modify({.qp_state = verbs::kReadyToReceive,
          .path_mtu = std::min(port.address.mtu, theirs.mtu),
          .rq_psn = peer.first_packet,
          .dest_qp_num = peer.number,
          .ah_attr = {.dgid = theirs.gid,
                      .sgid_index = port.gid_index(),
                      .hop_limit = 64,
                      .traffic_class = traffic_class,
                      .dlid = theirs.lid,
                      .is_global = port.address.ethernet,
                      .port_num = port.number},
          .max_dest_rd_atomic = depth,
          .min_rnr_timer = 12},
         verbs::kToReadyToReceive);
  modify({.qp_state = verbs::kReadyToSend,
          .sq_psn = address_.first_packet,
          .max_rd_atomic = depth,
          .timeout = kAckTimeout,
          .retry_cnt = kRetries},
         verbs::kToReadyToSend);
}

bool QueuePair::post(verbs::SendWr& first) {
  verbs::SendWr* refused;
  domain_->posts.count(1, 0);
  return qp_->context->post_send(qp_.get(), &first, &refused) == 0;
}

}  // namespace ferry::rdma
