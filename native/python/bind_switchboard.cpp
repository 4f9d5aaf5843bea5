#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "messaging/listener.hpp"
#include "messaging/switchboard.hpp"
#include "python/posts.hpp"

namespace ferry::python {
namespace {

using Board = const Handle<Switchboard>&;

std::optional<Owned> dial(Board self, std::optional<std::pair<std::string, uint16_t>> endpoint,
                          nb::bytes listener, bool inquiry, bool over_ucx, std::string own_address,
                          std::string name, nb::handle timeout, uint64_t limit, bool pooled) {
  Channel::Dialling dialling{{}, std::move(own_address), name, timeout_from(timeout, kForever)};
  dialling.hello.owner = Decoder(as_string(listener)).get<Token>();
  dialling.hello.purpose = inquiry ? Purpose::kInquiry : Purpose::kChannel;
  dialling.hello.over_ucx = over_ucx;
  std::optional<Endpoint> target;
  if (endpoint) target = Endpoint{endpoint->first, endpoint->second};
  auto channel = titled("connecting to", name,
                        [&] { return self->dial(target, std::move(dialling), {limit, pooled}); });
  return channel ? std::optional<Owned>(std::in_place, std::move(channel)) : std::nullopt;
}

Posted receive_pooled(Board self, nb::handle buffers, uint64_t tag) {
  auto loan = std::make_unique<Loan>();
  Post::Terms terms =
      terms_for(nullptr, *loan, buffers, {.writable = true}, {Label::kPooled, tag}, nb::none());
  auto post = std::make_shared<Receive>(nullptr, self->pool(), std::move(terms),
                                        Receive::Mode::kFillOrDrop);
  post->start();
  if (!post->done()) self->unpark_all();
  return Posted(post, kReceiving, "any peer", std::move(loan));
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
      .def_prop_ro("id", [](Listening self) { return as_bytes(bytes_of(self->id())); })
      .def_prop_ro("port", [](Listening self) { return self->port(); })
      .def_prop_ro("closed", [](Listening self) { return self.inherited() || self->closed(); })
      .def("accept",
           [](Listening self) {
             auto channel = self->accept();
             return channel ? std::optional<Owned>(std::in_place, std::move(channel))
                            : std::nullopt;
           })
      .def("waiting", [](Listening self) { return self.inherited() ? 0 : self->waiting(); })
      .def("arrival", [](Listening self) { return Pending(self->arrival(), "", ""); })
      .def("close", [](Listening self) {
        if (!self.inherited()) self->close();
        return !self.inherited();
      });

  nb::class_<Handle<Switchboard>>(module, "Switchboard")
      .def("__init__",
           [](Handle<Switchboard>* self, const Handle<Engine>& engine) {
             auto switchboard = std::make_shared<Switchboard>(engine->context());
             engine->host(switchboard);
             new (self) Handle(std::move(switchboard));
           })
      .def("listen",
           [](Board self, std::string ip, uint16_t port, uint64_t limit, bool pooled,
              bool unattended) {
             return Handle(self->listen({ip, port}, {limit, pooled, unattended}));
           })
      .def("dial", dial, any, flag, flag, flag, flag, flag, flag, flag, flag)
      .def("receive_pooled", receive_pooled, any, flag)
      .def("close", close_switchboard);
}

}  // namespace ferry::python
