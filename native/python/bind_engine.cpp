#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "net/openssl.hpp"
#include "python/pending.hpp"
#include "python/transports.hpp"
#include "rma/transfer_engine.hpp"

namespace ferry::python {
namespace {

using Self = const Handle<TransferEngine>&;

// Python's handle on a region, which keeps the region's memory alive.
class Registration {
 public:
  Registration(Self engine, nb::handle buffers, bool writable, nb::bytes description)
      : server_(engine->server),
        region_(std::make_shared<Region>(buffer_ref_->borrow(buffers, {.writable = writable}),
                                         writable, as_string(description))) {
    buffer_ref_->on_move([this] {
      if (region_.inherited() || !buffer_ref_) return;
      server_->regions().close(*region_);
      BufferRef::end_after(*region_, std::move(buffer_ref_));
    });
    server_->regions().add(region_.shared());
  }
  ~Registration() {
    if (!region_.inherited()) server_->regions().close(*region_);
  }

  Region& region() const { return *region_; }
  bool closed() const { return !buffer_ref_ || (!region_.inherited() && region_->closed()); }
  void publish(uint64_t position) { server_->regions().publish(*region_, position); }
  void give_name(std::string name) { server_->regions().publish(*region_, name); }

  void close() {
    if (!region_.inherited()) without_gil([this] { server_->regions().close(*region_); });
    buffer_ref_.reset();
    BufferRef::collect();
  }

 private:
  Handle<Server> server_;
  std::unique_ptr<BufferRef> buffer_ref_ = std::make_unique<BufferRef>();
  Handle<Region> region_;
};

void make_engine(Handle<TransferEngine>* self, std::string ip, uint16_t port, uint32_t transports,
                 Security security, std::optional<nb::bytes> key, nb::handle timeout,
                 std::string devices, uint8_t traffic_class) {
  Settings settings{{transports}, timeout_from(timeout, kForever), security};
  settings.fabric_devices = std::move(devices);
  settings.fabric_traffic_class = traffic_class;
  if (key) settings.key = as_string(*key);
  new (self) Handle(std::make_shared<TransferEngine>(std::move(settings), Endpoint{ip, port}));
}

std::optional<Handle<Peer>> connect_peer(Self self, Target target, uint64_t number,
                                         uint64_t epoch) {
  target.hello.link = number;
  target.hello.epoch = epoch;
  std::shared_ptr<Peer> made;
  PeerPool& peers = *self->peers;
  titled("connecting to", target.name, [&] { without_gil([&] { made = peers.connect(target); }); });
  if (!made) return std::nullopt;
  return Handle(std::move(made));
}

nb::dict stats(Self self) {
  BufferRef::collect();
  self->server->count_local_reads();
  nb::dict all;
  all["regions"] = self->server->regions().count();
  all["connections"] = self->server->connection_count() + self->peers->connection_count();
  all["pending_transfers"] = self->context()->pending_transfers.load();
  all["notifications_queued"] = self->server->notifications().size();
  return all;
}

nb::list take_notifications(Self self) {
  nb::list taken;
  // The loop is bounded, since peers may add notifications meanwhile.
  auto& queue = self->server->notifications();
  for (size_t left = queue.size(); left > 0; --left) {
    if (auto each = queue.take())
      taken.append(nb::make_tuple(as_bytes(each->payload), each->peer, each->region_id));
  }
  return taken;
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::enum_<Security>(module, "Security")
      .value("none", Security::kNone)
      .value("authenticate", Security::kAuthenticate)
      .value("encrypt", Security::kEncrypt);
  module.def("openssl_version", [] { return OpenSsl::get().OpenSSL_version(0); });

  nb::class_<Handle<TransferEngine>>(module, "Engine")
      .def("__init__", make_engine, "ip"_a, "port"_a, "transports"_a, "security"_a, "key"_a.none(),
           "timeout"_a, "rdma_devices"_a, "rdma_traffic_class"_a)
      .def_prop_ro("inherited", &Handle<TransferEngine>::inherited)
      .def_prop_ro("port", [](Self self) { return self->server->port(); })
      .def_prop_ro("id", [](Self self) { return as_bytes(bytes_of(self->server->id())); })
      .def("connect", connect_peer, "target"_a, "link"_a, "epoch"_a)
      .def(
          "set_default_key",
          [](Self self, nb::bytes key) {
            self->context()->security.set_default_key(as_string(key));
          },
          "key"_a)
      .def(
          "advertise", [](Self self, std::string all) { self->server->advertise(std::move(all)); },
          "addresses"_a)
      .def("start_publishing", [](Self self) { self->server->regions().start_publishing(); })
      .def("stats", stats)
      .def_prop_ro("metrics", [](Self self) { return Handle(self->context()->metrics); })
      .def("take_notifications", take_notifications)
      .def("arrival",
           [](Self self) {
             return Pending(self->server->notifications().arrival(), "waiting for",
                            "notifications");
           })
      .def("finish_writes",
           [](Self self) {
             if (!self.inherited()) await_ends(self->peers->background_writes());
           })
      .def(
          "raise_unseen",
          [](Self self, bool exiting) {
            using enum UnseenFailures::Scope;
            if (self.inherited()) return;
            titled("closing", "the engine",
                   [&] { require(self->context()->failures->take(exiting ? kAll : kUsual)); });
          },
          "even_with_handles"_a)
      .def("close", [](Self self) {
        if (self.inherited()) return;
        without_gil([&] { self->close(); });
        BufferRef::collect();
      });

  using It = Registration&;
  nb::class_<Registration>(module, "Region")
      .def(nb::init<Self, nb::handle, bool, nb::bytes>(), "engine"_a, "buffers"_a, "writable"_a,
           "description"_a)
      .def_prop_ro("id", [](It it) { return it.region().key().id; })
      .def_prop_ro("secret", [](It it) { return as_bytes(bytes_of(it.region().key().secret)); })
      .def_prop_ro("closed", &Registration::closed)
      .def_prop_ro("nbytes", [](It it) { return it.region().layout().nbytes(); })
      .def_prop_ro("leased", [](It it) { return it.region().board().leases != 0; })
      .def(
          "post",
          [](It it, nb::bytes description) { it.region().board().post(as_string(description)); },
          "description"_a)
      .def("notes", [](It it) { return as_bytes(Board::encode(it.region().board().notes())); })
      .def("give_name", &Registration::give_name, "name"_a)
      .def("publish", &Registration::publish, "position"_a)
      .def("close", &Registration::close);
}

}  // namespace ferry::python
