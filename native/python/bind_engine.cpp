#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "engine/engine.hpp"
#include "python/pending.hpp"
#include "wire/codec.hpp"

namespace ferry::python {
namespace {

using Self = const Handle<Engine>&;

// Python's handle on a region, with the memory that it lends.
class Registration {
 public:
  Registration(Self engine, nb::handle buffers, bool writable, nb::bytes description)
      : context_(engine->context()),
        region_(std::make_shared<Region>(loan_->borrow(buffers, {.writable = writable}), writable,
                                         as_string(description))) {
    loan_->on_move([this] {
      if (region_.inherited() || !loan_) return;
      context_->regions.close(*region_);
      Loan::end_after(*region_, std::move(loan_));
    });
    context_->regions.add(region_.shared());
  }
  ~Registration() {
    if (!region_.inherited()) context_->regions.close(*region_);
  }

  Region& region() const { return *region_; }
  bool closed() const { return !loan_ || (!region_.inherited() && region_->closed()); }
  void publish(uint64_t position) { context_->regions.publish(*region_, position); }

  void close() {
    if (!region_.inherited()) without_gil([this] { context_->regions.close(*region_); });
    loan_.reset();
    Loan::collect();
  }

 private:
  Handle<Context> context_;
  std::unique_ptr<Loan> loan_ = std::make_unique<Loan>();
  Handle<Region> region_;
};

void make_engine(Handle<Engine>* self, std::string ip, uint16_t port, uint32_t transports,
                 std::optional<nb::bytes> key, nb::handle timeout) {
  Settings settings{
      {transports}, key ? Key(as_string(*key)) : Key(), timeout_from(timeout, kForever)};
  new (self) Handle(std::make_shared<Engine>(std::move(settings), Endpoint{ip, port}));
}

std::optional<Handle<Link>> connect(Self self,
                                    std::optional<std::pair<std::string, uint16_t>> endpoint,
                                    bool over_ucx, nb::bytes owner, uint64_t link, uint64_t epoch,
                                    std::string own_address, std::string name) {
  Link::Target target{{}, std::move(own_address), name, std::nullopt};
  target.hello.owner = Decoder(as_string(owner)).get<Token>();
  target.hello.link = link;
  target.hello.epoch = epoch;
  target.hello.over_ucx = over_ucx;
  if (endpoint) target.endpoint = Endpoint{endpoint->first, endpoint->second};
  std::shared_ptr<Link> made;
  Engine& engine = *self;
  titled("connecting to", name,
         [&] { without_gil([&] { made = engine.connect(std::move(target)); }); });
  if (!made) return std::nullopt;
  return Handle(std::move(made));
}

nb::dict stats(Self self) {
  Loan::collect();
  Context& context = *self->context();
  nb::dict transports;
  for (size_t i = 0; i < std::size(kTransportNames); ++i) {
    Stats::Tally& reads = context.stats.of(static_cast<Transport>(i), Direction::kRead);
    Stats::Tally& writes = context.stats.of(static_cast<Transport>(i), Direction::kWrite);
    nb::dict tallies;
    tallies["reads"] = reads.transfers.load();
    tallies["writes"] = writes.transfers.load();
    tallies["bytes_read"] = reads.nbytes.load();
    tallies["bytes_written"] = writes.nbytes.load();
    transports[kTransportNames[i]] = tallies;
  }
  nb::dict all;
  all["regions"] = context.regions.count();
  all["connections"] = self->connection_count();
  all["pending_transfers"] = context.stats.pending.load();
  all["failed_transfers"] = context.stats.failed.load();
  all["notifications_queued"] = context.inbox.count();
  all["transports"] = transports;
  return all;
}

nb::list take_notifications(Self self) {
  nb::list taken;
  for (const Inbox::Notification& each : self->context()->inbox.take_all()) {
    taken.append(nb::make_tuple(as_bytes(each.payload), each.peer, each.region_id));
  }
  return taken;
}

}  // namespace

void bind_engine(nb::module_& module) {
  auto any = nb::arg().none();
  auto flag = nb::arg();

  nb::list names;
  for (const char* name : kTransportNames) names.append(name);
  module.attr("TRANSPORTS") = nb::tuple(names);
  module.def("hmac", [](nb::bytes key, nb::bytes message) {
    return as_bytes(bytes_of(hmac(as_string(key), as_string(message))));
  });

  nb::class_<Handle<Engine>>(module, "Engine")
      .def("__init__", make_engine, flag, flag, flag, any, flag)
      .def_prop_ro("inherited", &Handle<Engine>::inherited)
      .def_prop_ro("port", [](Self self) { return self->port(); })
      .def_prop_ro("id", [](Self self) { return as_bytes(bytes_of(self->context()->id)); })
      .def("connect", connect, any, flag, flag, flag, flag, flag, flag)
      .def("start_publishing", [](Self self) { self->context()->regions.start_publishing(); })
      .def("stats", stats)
      .def("take_notifications", take_notifications)
      .def("arrival",
           [](Self self) {
             return Pending(self->context()->inbox.arrival(), "waiting for", "notifications");
           })
      .def("finish_writes",
           [](Self self) {
             if (!self.inherited()) await_ends(self->background_writes());
           })
      .def("raise_unseen",
           [](Self self, bool exiting) {
             using enum UnseenFailures::Scope;
             if (self.inherited()) return;
             titled("closing", "the engine",
                    [&] { require(self->context()->failures->take(exiting ? kAll : kUsual)); });
           })
      .def("close", [](Self self) {
        if (self.inherited()) return;
        without_gil([&] { self->close(); });
        Loan::collect();
      });

  using It = Registration&;
  nb::class_<Registration>(module, "Region")
      .def(nb::init<Self, nb::handle, bool, nb::bytes>())
      .def_prop_ro("id", [](It it) { return it.region().key().id; })
      .def_prop_ro("secret", [](It it) { return as_bytes(bytes_of(it.region().key().secret)); })
      .def_prop_ro("closed", &Registration::closed)
      .def_prop_ro("nbytes", [](It it) { return it.region().layout().nbytes(); })
      .def_prop_ro("sequence", [](It it) { return it.region().versions().sequence(); })
      .def("holds_so_far", [](It it) { return it.region().versions().holds_so_far(); })
      .def("try_begin_update",
           [](It it, uint64_t holds) { return it.region().versions().try_begin_update(holds); })
      .def("end_update",
           [](It it, nb::bytes description) {
             it.region().versions().end_update(as_string(description));
           })
      .def("publish", &Registration::publish)
      .def("close", &Registration::close);
}

}  // namespace ferry::python
