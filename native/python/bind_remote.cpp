#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "addressing/compound_op.hpp"
#include "python/pending.hpp"
#include "python/transports.hpp"
#include "rma/transfer.hpp"

namespace ferry::python {
namespace {

// A local read up to `kKeepGilBytes` is over before another thread could have used the GIL. A read
// up to `kDirectReadBytes` is not worth a `Transfer`.
constexpr uint64_t kKeepGilBytes = 32 * KiB;
constexpr uint64_t kDirectReadBytes = 512 * KiB;

Duration timeout_on(const Peer& peer, nb::handle timeout) {
  return timeout_from(timeout, peer.context().settings.timeout);
}

std::string payload_from(nb::handle payload) {
  if (!PyObject_CheckBuffer(payload.ptr())) throw nb::type_error("a notification must be bytes");
  nb::object bytes = nb::steal(PyBytes_FromObject(payload.ptr()));
  if (!bytes.is_valid()) throw nb::python_error();
  return as_string(nb::borrow<nb::bytes>(bytes));
}

// One call of a verb. It blocks and returns None if its `keeper` is None. Otherwise it returns a
// `Pending`, and keeps the keeper alive until it has ended.
class Verb {
 public:
  Verb(const Handle<Remote>& remote, const char* action, nb::handle keeper)
      : remote_(remote.shared()), action_(action), background_(!keeper.is_none()) {
    BufferRef::collect();
    if (background_) (lasting_ref_ = std::make_unique<BufferRef>())->keep_alive(keeper);
  }

  template <class Body>
  nb::object run(nb::handle notify, nb::handle timeout, Body&& body) {
    return titled(action_, peer_name(), [&] {
      options_.timeout = timeout_on(*remote_->peer(), timeout);
      options_.blocking = !background_;
      if (!notify.is_none()) options_.notification = payload_from(notify);
      return body();
    });
  }

  uint64_t remote_size() const { return remote_->listing().nbytes; }

  Layout borrow(nb::handle buffers, Direction direction) {
    BufferRef& buffer_ref = background_ ? *lasting_ref_ : buffer_ref_;
    return buffer_ref.borrow(buffers,
                             {.writable = direction == Direction::kRead, .ready = &options_.ready});
  }

  bool try_read_directly(const Layout& to, int64_t offset) {
    if (background_ || options_.notification || options_.ready || to.nbytes() > kDirectReadBytes)
      return false;
    Remote::Path path = remote_->read_path();
    if (!path.source) return false;
    TransferRequest::check_range(offset, to.nbytes(), remote_size());
    to.require_disjoint();
    bool done = false;
    auto read = [&] { done = remote_->try_read_directly(path, to, offset); };
    bool quick =
        to.nbytes() <= kKeepGilBytes && !to.on_device() && !path.source->layout.on_device();
    quick ? read() : without_gil(read);
    return done;
  }

  template <class MakeRequest>
  nb::object start(MakeRequest&& make_request) {
    std::shared_ptr<Transfer> transfer;
    bool done = false;
    without_gil([&] {
      transfer = std::make_shared<Transfer>(remote_, make_request(), std::move(options_));
      transfer->start();
      // Most transfers end here, and so take the GIL back only once.
      if (!background_) done = progress_and_wait(*transfer, now() + kForever);
    });
    if (background_)
      return nb::cast(Pending(transfer, action_, peer_name(), std::move(lasting_ref_)));
    if (!done || !transfer->outcome().ok()) await(*transfer);
    BufferRef::collect();
    return nb::none();
  }

 private:
  const std::string& peer_name() const { return remote_->peer()->target().name; }

  const std::shared_ptr<Remote>& remote_;
  const char* action_;
  bool background_;
  Transfer::Options options_;
  BufferRef buffer_ref_;
  std::unique_ptr<BufferRef> lasting_ref_;
};

const char* action_of(bool writes) { return writes ? "write to" : "read from"; }

nb::object move_range(const Handle<Remote>& remote, bool writes, nb::handle buffers, nb::handle at,
                      nb::handle notify, nb::handle timeout, nb::handle keeper) {
  Direction direction = writes ? Direction::kWrite : Direction::kRead;
  Verb verb(remote, action_of(writes), keeper);
  return verb.run(notify, timeout, [&]() -> nb::object {
    int64_t offset = offset_from(at);
    Layout local = verb.borrow(buffers, direction);
    if (!writes && verb.try_read_directly(local, offset)) return nb::none();
    return verb.start([&] {
      return TransferRequest::of_range(direction, std::move(local), offset, verb.remote_size());
    });
  });
}

nb::object move_blocks(const Handle<Remote>& remote, bool writes, nb::handle buffers,
                       nb::handle local_offsets, nb::handle remote_offsets, nb::handle lengths,
                       nb::handle notify, nb::handle timeout, nb::handle keeper) {
  Direction direction = writes ? Direction::kWrite : Direction::kRead;
  Verb verb(remote, action_of(writes), keeper);
  return verb.run(notify, timeout, [&] {
    BufferRef lists;
    TransferRequest::Blocks blocks{lists.borrow_items<int64_t>(local_offsets),
                                   lists.borrow_items<int64_t>(remote_offsets),
                                   lists.borrow_items<int64_t>(lengths)};
    Layout local = verb.borrow(buffers, direction);
    return verb.start([&] {
      return TransferRequest::of_blocks(direction, std::move(local), blocks, verb.remote_size());
    });
  });
}

nb::object notify(const Handle<Remote>& remote, nb::handle payload, nb::handle timeout,
                  nb::handle keeper) {
  if (payload.is_none()) throw nb::type_error("a notification must be bytes");
  Verb verb(remote, "notification to", keeper);
  return verb.run(payload, timeout, [&] { return verb.start([] { return std::nullopt; }); });
}

Handle<Remote> open(const Handle<Peer>& peer, uint64_t id, nb::bytes secret, nb::handle timeout) {
  return titled("opening a region of", peer->target().name, [&] {
    RegionKey key{id, Decoder(as_string(secret)).get<Token>()};
    return Handle(std::make_shared<Remote>(peer.shared(), key, timeout_on(*peer, timeout), await));
  });
}

nb::tuple look_up(const Handle<Peer>& peer, uint64_t position, std::string name,
                  nb::handle timeout) {
  return titled("look-up at", peer->target().name, [&] {
    Request request{.op = Op::kLookUp, .region = {}, .argument = position};
    Response response = call(peer.shared(), request, timeout_on(*peer, timeout), await, name);
    Decoder in(response.body);
    auto found = in.get<Regions::Published>();
    return nb::make_tuple(found.position, found.nbytes, as_bytes(bytes_of(peer->owner().id)),
                          found.key.id, as_bytes(bytes_of(found.key.secret)), as_bytes(in.rest()));
  });
}

// Of a compound, it is its first transfer, and null until that has started.
std::shared_ptr<Transfer> transfer_in(const Pending& pending) {
  if (auto* compound = dynamic_cast<CompoundOp*>(&pending.operation()))
    return compound->first_transfer();
  return std::dynamic_pointer_cast<Transfer>(pending.shared());
}

}  // namespace

void bind_remote(nb::module_& module) {
  using Self = const Handle<Remote>&;

  nb::class_<Handle<Peer>>(module, "Peer")
      .def_prop_ro("closed", [](const Handle<Peer>& self) { return self->closed(); })
      .def_prop_ro("ready", [](const Handle<Peer>& self) { return self->ready(); })
      .def("open", open, "region"_a, "secret"_a, "timeout"_a.none())
      .def("look_up", look_up, "position"_a, "name"_a, "timeout"_a.none());

  nb::class_<Handle<Remote>>(module, "Remote")
      .def_prop_ro("nbytes", [](Self self) { return self->listing().nbytes; })
      .def_prop_ro("writable", [](Self self) { return self->listing().writable; })
      .def_prop_ro("sequence", [](Self self) { return self->listing().sequence; })
      .def_prop_ro("description", [](Self self) { return as_bytes(self->listing().description); })
      .def_prop_ro("transport",
                   [](Self self) -> std::optional<std::string> {
                     if (auto transport = self->transport()) return transport->name;
                     return std::nullopt;
                   })
      .def_prop_ro("connected",
                   [](Self self) { return self->transport() && !self->peer()->closed(); })
      .def_prop_ro("encrypted", [](Self self) { return self->peer()->owner().encrypted; })
      .def_prop_ro("passed_over", [](Self self) { return by_name(self->passed_over()); })
      .def("move", move_range, "writes"_a, "buffers"_a.none(), "offset"_a.none(), "notify"_a.none(),
           "timeout"_a.none(), "keeper"_a.none())
      .def("move_blocks", move_blocks, "writes"_a, "buffers"_a.none(), "local_offsets"_a,
           "remote_offsets"_a, "lengths"_a, "notify"_a.none(), "timeout"_a.none(),
           "keeper"_a.none())
      .def("notify", notify, "payload"_a.none(), "timeout"_a.none(), "keeper"_a.none())
      .def(
          "succeed", [](Self self, Self earlier) { self->succeed(*earlier); }, "earlier"_a)
      .def("finish_writes",
           [](Self self) {
             if (!self.inherited()) await_ends(self->background_writes());
           })
      .def(
          "close",
          [](Self self, bool quietly) {
            if (self.inherited()) return;
            if (quietly) self->failures()->dismiss();
            without_gil([&] { self->close(); });
            BufferRef::collect();
            titled("closing the remote at", self->peer()->target().name,
                   [&] { require(self->failures()->take()); });
          },
          "quietly"_a);

  module.def(
      "transport_of",
      [](const Pending& pending) -> std::string {
        auto transfer = transfer_in(pending);
        return transfer ? transfer->transport()->name : "";
      },
      "transfer"_a);
  module.def(
      "passed_over_by",
      [](const Pending& pending) {
        auto transfer = transfer_in(pending);
        return transfer && transfer->done() ? by_name(transfer->passed_over()) : nb::dict();
      },
      "transfer"_a);
  module.def(
      "nbytes_of",
      [](const Pending& pending) { return dynamic_cast<Transfer&>(pending.operation()).nbytes(); },
      "transfer"_a);
}

}  // namespace ferry::python
