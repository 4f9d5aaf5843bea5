#pragma once

#include "base/metrics.hpp"
#include "streams/rdma/ports.hpp"

namespace ferry::rdma {

inline constexpr uint32_t kQueueDepth = 256;

// What one connection has on one port. The protection domain is its own, so that a key which one
// peer is given opens nothing to another.
class Domain {
 public:
  Domain(Port port, Metrics& metrics);
  ~Domain();

  const Port& port() const { return port_; }
  verbs::Pd* pd() const { return pd_.get(); }
  verbs::Cq* cq() const { return cq_.get(); }
  // Readable after `arm`, once there is a completion.
  int fd() const { return fd_.get(); }

  void arm();
  void take_events();
  std::span<verbs::Wc> poll(std::span<verbs::Wc> room);

  // These count the reads into users' memory and into ours, and the calls that post them. The
  // errors of the last are the failures of links.
  Series &direct, &staged, &posts;

 private:
  struct Free {
    void operator()(verbs::Pd* pd) const { verbs::library().ibv_dealloc_pd(pd); }
    void operator()(verbs::Cq* cq) const { verbs::library().ibv_destroy_cq(cq); }
    void operator()(verbs::Channel* each) const { verbs::library().ibv_destroy_comp_channel(each); }
  };

  const Port port_;
  std::unique_ptr<verbs::Pd, Free> pd_;
  std::unique_ptr<verbs::Channel, Free> channel_;
  std::unique_ptr<verbs::Cq, Free> cq_;
  UniqueFd fd_;
};

// A reliable connected queue pair. Once it is destroyed, its port touches no memory for it.
class QueuePair {
 public:
  // What the peer's queue pair must know of this one.
  struct Address {
    uint32_t number = 0;
    uint32_t first_packet = 0;
  };

  explicit QueuePair(std::shared_ptr<Domain> domain);
  ~QueuePair();

  const Address& address() const { return address_; }
  // On RoCE this waits for ARP, up to a second.
  void connect(const PortAddress& port, Address peer, uint8_t traffic_class);
  // Posts a chain of requests, and says whether it could.
  bool post(verbs::SendWr& first);

 private:
  void modify(verbs::QpAttributes attributes, int which);

  const std::shared_ptr<Domain> domain_;
  std::unique_ptr<verbs::Qp, void (*)(verbs::Qp*)> qp_;
  Address address_;
};

}  // namespace ferry::rdma
