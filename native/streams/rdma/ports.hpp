#pragma once

// The ports of this host's RDMA devices, and which of them to pair with a peer's.

#include <map>
#include <memory>
#include <vector>

#include "base/unique_fd.hpp"
#include "memory/layout.hpp"
#include "streams/rdma/library.hpp"

namespace ferry::rdma {

inline constexpr size_t kMaxPorts = 16;
// A bit for each of one end's ports.
using PortSet = uint16_t;

// An open device, which the connections of a process share.
class Nic {
 public:
  explicit Nic(verbs::Nic* device);
  ~Nic();

  verbs::Context* context() const { return context_; }

 private:
  verbs::Context* context_;
  UniqueFd commands_, events_;
};

// What a peer must know of a port to reach it.
struct PortAddress {
  verbs::Gid gid;
  uint16_t lid;
  uint8_t mtu;
  uint8_t ethernet;
  uint8_t active;
  uint8_t read_depth;  // How many reads a queue pair can have on the wire.
};

struct Port {
  // The kernel numbers a GID anew when its interface comes back. Throws if it is gone.
  uint8_t gid_index() const;

  std::shared_ptr<Nic> nic;
  std::string name;  // Such as "mlx5_0:1".
  uint8_t number;
  PortAddress address;
  uint32_t gid_type;
  std::string pci_path;  // Empty for a device in software.
  int numa_node = -1;
};

struct Ports {
  std::vector<Port> usable;
  std::map<std::string, std::string> unusable;  // The reason for each.
};

// `wanted` has names of devices or ports, with commas between them, and is empty for all.
Ports find_ports(const std::string& wanted);
// The same, but it throws kUnavailable unless one is active.
std::vector<Port> require_ports(const std::string& wanted);

// The ports that share most of their PCI path with a device, or the calling thread's NUMA node.
PortSet nearest_ports(const std::vector<Port>& ports, Device device);

// Pairs every port with one of the other end's, by subnet. Both ends get the same pairs.
std::vector<std::pair<size_t, size_t>> pair_ports(std::span<const PortAddress> client,
                                                  std::span<const PortAddress> server);

}  // namespace ferry::rdma
