#include <arpa/inet.h>
#include <nanobind/stl/string.h>

#include "python/bridge.hpp"
#include "streams/rdma/ports.hpp"

namespace ferry::python {

void bind_rdma(nb::module_& module) {
  module.def(
      "rdma_ports",
      [](const std::string& wanted) {
        rdma::Ports ports = rdma::find_ports(wanted);
        nb::list usable;
        for (const rdma::Port& port : ports.usable) {
          const char* kind = !port.address.ethernet            ? "InfiniBand"
                             : port.gid_type == verbs::kRoceV2 ? "RoCE v2"
                                                               : "RoCE v1";
          char gid[INET6_ADDRSTRLEN];
          inet_ntop(AF_INET6, port.address.gid.data(), gid, sizeof gid);
          usable.append(nb::make_tuple(port.name, kind, static_cast<const char*>(gid),
                                       port.gid_index(), port.address.active != 0));
        }
        nb::dict unusable;
        for (const auto& [name, why] : ports.unusable) unusable[name.c_str()] = why;
        return nb::make_tuple(usable, unusable);
      },
      "wanted"_a);
  module.def(
      "require_rdma_port", [](const std::string& wanted) { rdma::require_ports(wanted); },
      "wanted"_a);
  module.def("locked_memory_limit", verbs::locked_memory_limit);
}

}  // namespace ferry::python
