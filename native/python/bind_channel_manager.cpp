#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "messaging/channel_manager.hpp"
#include "messaging/listener.hpp"
#include "python/message_ops.hpp"
#include "python/transports.hpp"
#include "rma/transfer_engine.hpp"

namespace ferry::python {
namespace {

using Manager = const Handle<ChannelManager>&;

std::optional<ChannelHandle> connect(Manager self, Target target, bool inquiry, nb::handle timeout,
                                     uint64_t limit, bool pooled) {
  target.hello.purpose = inquiry ? Purpose::kInquiry : Purpose::kChannel;
  auto channel = titled("connecting to", target.name, [&] {
    return self->connect(target, timeout_from(timeout, kForever), {limit, pooled});
  });
  return channel ? std::optional<ChannelHandle>(std::in_place, std::move(channel)) : std::nullopt;
}

PendingMessageOp receive_pooled(Manager self, nb::handle buffers, uint64_t tag) {
  auto buffer_ref = std::make_unique<BufferRef>();
  MessageOp::Params params = params_for(nullptr, *buffer_ref, buffers, {.writable = true},
                                        {MatchKey::kPooled, tag}, nb::none());
  auto op = std::make_shared<Receive>(nullptr, self->pool(), std::move(params),
                                      Receive::Mode::kFillOrDrop);
  op->params().layout.on_device() ? without_gil([&] { op->start(); }) : op->start();
  if (!op->done()) self->unpark_all();
  return PendingMessageOp(op, kReceiving, "any peer", std::move(buffer_ref));
}

void close_manager(Manager self) {
  if (self.inherited()) return;
  std::vector<std::shared_ptr<Channel>> channels;
  without_gil([&] { channels = self->begin_close_all(); });
  for (const auto& channel : channels) follow(channel->ended(), "", "").ends_within(nb::none());
}

}  // namespace

void bind_channel_manager(nb::module_& module) {
  using Listening = const Handle<ChannelListener>&;
  nb::class_<Handle<ChannelListener>>(module, "Listener")
      .def_prop_ro("id", [](Listening self) { return as_bytes(bytes_of(self->listener().id())); })
      .def_prop_ro("port", [](Listening self) { return self->listener().port(); })
      .def_prop_ro("closed", [](Listening self) { return self.inherited() || self->closed(); })
      .def("accept",
           [](Listening self) {
             auto channel = self->waiting().take();
             return channel ? std::optional<ChannelHandle>(std::in_place, std::move(*channel))
                            : std::nullopt;
           })
      .def("waiting", [](Listening self) { return self.inherited() ? 0 : self->waiting().size(); })
      .def("refuse_channels", [](Listening self) { self->refuse_channels(); })
      .def("arrival", [](Listening self) { return Pending(self->waiting().arrival(), "", ""); })
      .def("close", [](Listening self) {
        if (!self.inherited()) self->close();
        return !self.inherited();
      });

  nb::class_<Handle<ChannelManager>>(module, "ChannelManager")
      .def(
          "__init__",
          [](Handle<ChannelManager>* self, const Handle<TransferEngine>& engine) {
            auto manager = std::make_shared<ChannelManager>(engine->context());
            engine->add(manager);
            new (self) Handle(std::move(manager));
          },
          "engine"_a)
      .def(
          "listen",
          [](Manager self, std::string ip, uint16_t port, uint64_t limit, bool pooled,
             bool auto_accept, std::optional<nb::bytes> secret) {
            return Handle(
                self->listen({ip, port}, {limit, pooled, auto_accept, secret_from(secret)}));
          },
          "ip"_a, "port"_a, "limit"_a, "pooled"_a, "auto_accept"_a, "secret"_a.none())
      .def("connect", connect, "target"_a, "inquiry"_a, "timeout"_a, "limit"_a, "pooled"_a)
      .def("receive_pooled", receive_pooled, "buffers"_a.none(), "tag"_a)
      .def("close", close_manager);
}

}  // namespace ferry::python
