#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "messaging/listener.hpp"
#include "messaging/switchboard.hpp"
#include "python/posts.hpp"
#include "rma/transfer_engine.hpp"

namespace ferry::python {
namespace {

using Board = const Handle<Switchboard>&;

std::optional<Owned> dial(Board self, Target target, bool inquiry, nb::handle timeout,
                          uint64_t limit, bool pooled) {
  target.hello.purpose = inquiry ? Purpose::kInquiry : Purpose::kChannel;
  auto channel = titled("connecting to", target.name, [&] {
    return self->dial(target, timeout_from(timeout, kForever), {limit, pooled});
  });
  return channel ? std::optional<Owned>(std::in_place, std::move(channel)) : std::nullopt;
}

Posted receive_pooled(Board self, nb::handle buffers, uint64_t tag) {
  auto buffer_ref = std::make_unique<BufferRef>();
  Post::Params params = params_for(nullptr, *buffer_ref, buffers, {.writable = true},
                                   {Label::kPooled, tag}, nb::none());
  auto post = std::make_shared<Receive>(nullptr, self->pool(), std::move(params),
                                        Receive::Mode::kFillOrDrop);
  post->start();
  if (!post->done()) self->unpark_all();
  return Posted(post, kReceiving, "any peer", std::move(buffer_ref));
}

void close_switchboard(Board self) {
  if (self.inherited()) return;
  std::vector<std::shared_ptr<Channel>> channels;
  without_gil([&] { channels = self->hang_up_all(); });
  for (const auto& channel : channels) follow(channel->ended(), "", "").ends_within(nb::none());
}

}  // namespace

void bind_switchboard(nb::module_& module) {
  auto any = nb::arg().none();
  auto flag = nb::arg();
  using Listening = const Handle<ChannelListener>&;
  nb::class_<Handle<ChannelListener>>(module, "Listener")
      .def_prop_ro("id", [](Listening self) { return as_bytes(bytes_of(self->listener().id())); })
      .def_prop_ro("port", [](Listening self) { return self->listener().port(); })
      .def_prop_ro("closed", [](Listening self) { return self.inherited() || self->closed(); })
      .def("accept",
           [](Listening self) {
             auto channel = self->waiting().take();
             return channel ? std::optional<Owned>(std::in_place, std::move(*channel))
                            : std::nullopt;
           })
      .def("waiting", [](Listening self) { return self.inherited() ? 0 : self->waiting().size(); })
      .def("refuse_channels", [](Listening self) { self->refuse_channels(); })
      .def("arrival", [](Listening self) { return Pending(self->waiting().arrival(), "", ""); })
      .def("close", [](Listening self) {
        if (!self.inherited()) self->close();
        return !self.inherited();
      });

  nb::class_<Handle<Switchboard>>(module, "Switchboard")
      .def("__init__",
           [](Handle<Switchboard>* self, const Handle<TransferEngine>& engine) {
             auto switchboard = std::make_shared<Switchboard>(engine->context());
             engine->add(switchboard);
             new (self) Handle(std::move(switchboard));
           })
      .def("listen",
           [](Board self, std::string ip, uint16_t port, uint64_t limit, bool pooled,
              bool auto_accept) {
             return Handle(self->listen({ip, port}, {limit, pooled, auto_accept}));
           })
      .def("dial", dial)
      .def("receive_pooled", receive_pooled, any, flag)
      .def("close", close_switchboard);
}

}  // namespace ferry::python
