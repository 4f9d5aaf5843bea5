#include "streams/rdma/ports.hpp"

#include <sched.h>

#include <bit>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "device/driver.hpp"

namespace ferry::rdma {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxGids = 1024;
constexpr int kMaxReadDepth = 16;

struct OpenNics {
  std::map<std::string, std::weak_ptr<Nic>> by_name;
};

std::shared_ptr<Nic> open_nic(verbs::Nic* device) {
  std::weak_ptr<Nic>& known = per_process<OpenNics>().by_name[device->name];
  std::shared_ptr<Nic> nic = known.lock();
  if (!nic) known = nic = std::make_shared<Nic>(device);
  return nic;
}

std::vector<verbs::GidEntry> gids_of(const Nic& nic, uint8_t port) {
  std::vector<verbs::GidEntry> all(kMaxGids);
  long count = verbs::library()._ibv_query_gid_table(nic.context(), all.data(), all.size(), 0,
                                                     sizeof(verbs::GidEntry));
  if (count < 0) verbs::fail("ibv_query_gid_table", -count);
  all.resize(count);
  std::erase_if(all, [&](const auto& each) { return each.port_num != port; });
  return all;
}

bool is_ipv4(const verbs::Gid& gid) {
  constexpr std::array<uint8_t, 12> kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kMapped.begin(), kMapped.end(), gid.begin());
}

bool is_link_local(const verbs::Gid& gid) {
  return is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && gid[1] >> 6 == 2;
}

// Only RoCE v2 crosses routers, and only with an address that an administrator has given.
auto rank_of(const verbs::GidEntry& entry) {
  return std::tuple(entry.gid_type == verbs::kRoceV2, !is_link_local(entry.gid),
                    is_ipv4(entry.gid));
}

std::string real_path(const fs::path& link) {
  std::error_code missing;
  return fs::canonical(link, missing);
}

Port describe(std::shared_ptr<Nic> nic, const verbs::NicAttributes& limits, uint8_t number) {
  verbs::PortAttributes state{};
  if (int failed = verbs::library().ibv_query_port(nic->context(), number, &state))
    verbs::fail("ibv_query_port", failed);
  bool active = state.state == verbs::kPortActive, ethernet = state.link_layer == verbs::kEthernet;
  std::vector<verbs::GidEntry> gids = gids_of(*nic, number);
  auto best = ethernet ? std::ranges::max_element(gids, {}, rank_of) : gids.begin();
  // A RoCE port keeps its address while it is down, so it can join a connection later.
  if (!active && (!ethernet || gids.empty() || is_link_local(best->gid)))
    throw Error(Code::kUnavailable, "its link is down");
  if (gids.empty()) throw Error(Code::kUnavailable, "it has no GID: give its interface an address");
  int depth = std::min({limits.max_qp_rd_atom, limits.max_qp_init_rd_atom, kMaxReadDepth});
  if (depth < 1) throw Error(Code::kUnavailable, "it has no RDMA reads");
  const verbs::Nic& device = *nic->context()->device;
  fs::path hardware = fs::path(device.ibdev_path) / "device";
  int numa_node = -1;
  std::ifstream(hardware / "numa_node") >> numa_node;
  return {.nic = nic,
          .name = device.name + (":" + std::to_string(number)),
          .number = number,
          .address = {best->gid, state.lid, static_cast<uint8_t>(state.active_mtu), ethernet,
                      active, static_cast<uint8_t>(depth)},
          .gid_type = best->gid_type,
          .pci_path = real_path(hardware),
          .numa_node = numa_node};
}

// Ports with no address of their own are mostly those that nobody has set up.
void drop_unconfigured(Ports& ports) {
  auto unconfigured = [](const Port& port) {
    return port.address.ethernet && is_link_local(port.address.gid);
  };
  if (std::ranges::all_of(ports.usable, unconfigured)) return;
  std::erase_if(ports.usable, [&](const Port& port) {
    if (unconfigured(port)) ports.unusable[port.name] = "it has only a link-local address";
    return unconfigured(port);
  });
}

long shared_steps(const fs::path& one, const fs::path& other) {
  return std::distance(one.begin(),
                       std::mismatch(one.begin(), one.end(), other.begin(), other.end()).first);
}

size_t shared_prefix_bits(const verbs::Gid& one, const verbs::Gid& other) {
  size_t bytes = std::ranges::mismatch(one, other).in1 - one.begin();
  if (bytes == one.size()) return 8 * bytes;
  return 8 * bytes + std::countl_zero<uint8_t>(one[bytes] ^ other[bytes]);
}

}  // namespace

Nic::Nic(verbs::Nic* device) {
  UniqueFd::ForkLock no_fork;
  context_ = verbs::library().ibv_open_device(device);
  if (context_ == nullptr) verbs::fail("ibv_open_device");
  commands_ = no_fork.adopt(context_->cmd_fd);
  events_ = no_fork.adopt(context_->async_fd);
}

Nic::~Nic() {
  UniqueFd::ForkLock no_fork;
  commands_.release();
  events_.release();
  verbs::library().ibv_close_device(context_);
}

uint8_t Port::gid_index() const {
  for (const verbs::GidEntry& each : gids_of(*nic, number)) {
    if (each.gid == address.gid && each.gid_type == gid_type) return each.gid_index;
  }
  throw Error(Code::kUnavailable, "the port has lost its address");
}

Ports find_ports(const std::string& wanted) {
  const verbs::Library& ibv = verbs::library();
  std::set<std::string> names;
  std::istringstream list(wanted);
  for (std::string name; std::getline(list, name, ',');) names.insert(name);
  Ports ports;
  for (const std::string& name : names) ports.unusable[name] = "this host has no such device";
  auto is_wanted = [&](const std::string& name) {
    ports.unusable.erase(name);
    return names.empty() || names.contains(name);
  };

  UniqueFd::ForkLock no_fork;
  int count = 0;
  std::unique_ptr<verbs::Nic*[], void (*)(verbs::Nic**)> devices(
      ibv.ibv_get_device_list(&count),
      [](verbs::Nic** all) { verbs::library().ibv_free_device_list(all); });
  for (int i = 0; devices && i < count; ++i) {
    std::string name = devices[i]->name;
    bool whole = is_wanted(name);
    auto port_of_it = names.lower_bound(name + ":");
    if (!whole && (port_of_it == names.end() || !port_of_it->starts_with(name + ":"))) continue;
    Status opened = attempt([&] {
      if (devices[i]->transport_type != verbs::kInfiniBandTransport)
        throw Error(Code::kUnavailable, "it is neither InfiniBand nor RoCE: use ucx");
      std::shared_ptr<Nic> nic = open_nic(devices[i]);
      verbs::NicAttributes limits{};
      if (int failed = ibv.ibv_query_device(nic->context(), &limits))
        verbs::fail("ibv_query_device", failed);
      for (int number = 1; number <= limits.phys_port_cnt; ++number) {
        std::string port = name + ":" + std::to_string(number);
        if (!is_wanted(port) && !whole) continue;
        Status found = attempt([&] {
          if (ports.usable.size() == kMaxPorts) throw Error(Code::kUnavailable, "16 are in use");
          ports.usable.push_back(describe(nic, limits, number));
        });
        if (!found.ok()) ports.unusable[port] = found.cause;
      }
    });
    if (!opened.ok()) ports.unusable[name] = opened.cause;
  }
  std::ranges::sort(ports.usable, {}, &Port::name);
  if (names.empty()) drop_unconfigured(ports);
  return ports;
}

std::vector<Port> require_ports(const std::string& wanted) {
  Ports ports = find_ports(wanted);
  if (std::ranges::any_of(ports.usable, [](const Port& port) { return port.address.active; }))
    return std::move(ports.usable);
  for (const Port& port : ports.usable) ports.unusable[port.name] = "its link is down";
  std::string causes;
  for (const auto& [name, why] : ports.unusable)
    causes += (causes.empty() ? "" : "; ") + name + ": " + why;
  throw Error(Code::kUnavailable, causes.empty() ? "libibverbs finds no RDMA device"
                                                 : "no RDMA device can be used (" + causes + ")");
}

PortSet nearest_ports(const std::vector<Port>& ports, Device device) {
  if (ports.size() == 1) return 1;
  fs::path place;
  unsigned node = 0;
  if (device.kind == Device::kHost) {
    getcpu(nullptr, &node);
  } else {
    place = real_path(fs::path("/sys/bus/pci/devices") / OnDevice(device)->pci_address());
  }
  PortSet nearest = 0;
  long best = -1;
  for (size_t i = 0; i < ports.size(); ++i) {
    long shared = device.kind == Device::kHost ? ports[i].numa_node == static_cast<int>(node)
                                               : shared_steps(ports[i].pci_path, place);
    if (shared > best) nearest = 0;
    if (shared >= best) nearest |= 1 << i;
    best = std::max(best, shared);
  }
  return nearest;
}

std::vector<std::pair<size_t, size_t>> pair_ports(std::span<const PortAddress> client,
                                                  std::span<const PortAddress> server) {
  std::vector<std::pair<size_t, size_t>> candidates, pairs;
  for (size_t i = 0; i < client.size(); ++i) {
    for (size_t j = 0; j < server.size(); ++j) {
      if (client[i].ethernet == server[j].ethernet &&
          is_ipv4(client[i].gid) == is_ipv4(server[j].gid))
        candidates.emplace_back(i, j);
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), [&](auto pair) {
    const PortAddress &ours = client[pair.first], &theirs = server[pair.second];
    // On InfiniBand, only the first half of a GID names the subnet.
    size_t bits =
        std::min<size_t>(shared_prefix_bits(ours.gid, theirs.gid), ours.ethernet ? 128 : 64);
    return std::pair(bits, pair.first == pair.second);
  });
  PortSet of_client = 0, of_server = 0;
  // The first pass gives each port a partner of its own, and the second pairs those left over.
  for (int most_in_use : {0, 1}) {
    for (auto [i, j] : candidates) {
      if ((of_client >> i & 1) + (of_server >> j & 1) > most_in_use) continue;
      pairs.emplace_back(i, j);
      of_client |= 1 << i;
      of_server |= 1 << j;
    }
  }
  return pairs;
}

}  // namespace ferry::rdma
