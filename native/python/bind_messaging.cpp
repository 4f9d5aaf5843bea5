#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "python/posts.hpp"
#include "python/transports.hpp"

namespace ferry::python {
namespace {

// How long a task may go on from one message to the next before its event loop gets a turn.
constexpr Duration kSlice = std::chrono::microseconds(250);

// What a verb returns: a `Posted`, the size, or the size only if that takes no time.
enum class Manner { kStart, kBlock, kAwait };

bool loop_needs_a_turn(bool waits) {
  thread_local Instant last_turn;
  Instant time = now();
  if (!waits && time - last_turn < kSlice) return false;
  last_turn = time;
  return true;
}

void begin(Post& post, Manner manner) {
  ProgressGuard guard = post.guard();
  auto start = [&] { post.start_under(guard); };
  post.params().layout.nbytes() <= kMaxEagerBytes ? start() : without_gil(start);
  if (post.done() || manner == Manner::kStart) return;
  if (manner == Manner::kBlock) {
    post.stop_polling();
    without_gil([&] { ProgressGuard::poll({&guard, 1}, now() + kSignalCheck); });
  } else if (post.channel()->worth_a_brief_poll(post)) {
    without_gil([&] { post.channel()->poll_briefly(post, guard); });
  }
}

nb::object run(const std::shared_ptr<Post>& post, const char* action,
               std::unique_ptr<BufferRef> buffer_ref, Manner manner) {
  begin(*post, manner);
  bool succeeded = post->done() && post->outcome().ok();
  if (manner == Manner::kBlock) {
    if (!succeeded) await(*post);
  } else if (manner == Manner::kStart || loop_needs_a_turn(!succeeded)) {
    return nb::cast(Posted(post, action, post->channel()->peer().name, std::move(buffer_ref)));
  }
  return nb::int_(post->nbytes());
}

nb::object send(const Owned& self, nb::handle buffers, uint8_t space, uint64_t tag, uint8_t form,
                nb::bytes note, nb::handle timeout, int manner) {
  return titled(kSending, self->peer().name, [&] {
    if (note.size() > kMaxNoteBytes) {
      throw Error(Code::kInvalid, "describing these buffers takes more than 8 MiB");
    }
    auto buffer_ref = std::make_unique<BufferRef>();
    Post::Params params = params_for(&*self, *buffer_ref, buffers, {}, {space, tag}, timeout);
    auto post = std::make_shared<Send>(self.shared(), std::move(params), form, as_string(note));
    if (Manner(manner) == Manner::kStart) post->report_failure_to(self->failures());
    return run(post, kSending, std::move(buffer_ref), Manner(manner));
  });
}

nb::object receive(const Owned& self, nb::handle buffers, uint8_t space, uint64_t tag, int mode,
                   Posted* claim, nb::handle timeout, int manner) {
  return titled(kReceiving, self->peer().name, [&] {
    auto buffer_ref = std::make_unique<BufferRef>();
    Label label = claim ? claim->message().label : Label{space, tag};
    Post::Params params =
        params_for(&*self, *buffer_ref, buffers, {.writable = true}, label, timeout);
    auto post =
        std::make_shared<Receive>(self.shared(), self->mailbox_for(label), std::move(params),
                                  Receive::Mode(mode), claim ? claim->spend() : nullptr);
    return run(post, kReceiving, std::move(buffer_ref), Manner(manner));
  });
}

Posted claim(const Owned& self, uint8_t space, uint64_t tag, nb::handle timeout, int manner) {
  return titled(kReceiving, self->peer().name, [&] {
    BufferRef nothing;
    Label label{space, tag};
    auto post = std::make_shared<Receive>(
        self.shared(), self->mailbox_for(label),
        params_for(&*self, nothing, nb::tuple(), {}, label, timeout), Receive::Mode::kClaim);
    begin(*post, Manner(manner));
    return Posted(post, kReceiving, self->peer().name, nullptr);
  });
}

std::optional<uint64_t> probe(const Owned& self, uint8_t space, uint64_t tag) {
  if (self->hung_up()) throw Error(Code::kClosed, "the channel is closed");
  ProgressGuard(*self).turn();
  auto message = self->mailbox_for({space, tag})->peek({space, tag});
  return message ? std::optional(message->nbytes) : std::nullopt;
}

}  // namespace

void bind_messaging(nb::module_& module) {
  auto any = nb::arg().none();
  auto flag = nb::arg();
  module.attr("POOLED") = Label::kPooled;
  module.attr("ACTIVE") = Label::kActive;

  nb::class_<Posted, Pending>(module, "Posted")
      .def_prop_ro("nbytes", &Posted::nbytes)
      .def_prop_ro("form", [](Posted& self) { return self.message().form; })
      .def_prop_ro("note", [](Posted& self) { return as_bytes(self.message().note); })
      .def("undo", &Posted::undo, any);

  using Self = const Owned&;
  nb::class_<Owned>(module, "Channel")
      .def_prop_ro("peer", [](Self self) { return self->peer().name; })
      .def_prop_ro("listener", [](Self self) { return as_bytes(bytes_of(self->peer().listener)); })
      .def_prop_ro("peer_transports", [](Self self) { return self->peer().transports.bits; })
      .def_prop_ro("stream", [](Self self) { return self->stream()->name; })
      .def("path",
           [](Self self) {
             auto [transport, passed_over] = self->path();
             return nb::make_tuple(transport->name, by_name(passed_over));
           })
      .def_prop_ro("closed",
                   [](Self self) {
                     return self.inherited() || self->hung_up() || self->stopped()->closed();
                   })
      .def("opened",
           [](Self self) { return follow(self->opened(), "connecting to", self->peer().name); })
      .def("stopped", [](Self self) { return follow(self->stopped(), "", ""); })
      .def("ended",
           [](Self self) {
             const std::shared_ptr<Operation>& ended = self->ended();
             if (ended->done() && ended->report()->seen) return follow(self->stopped(), "", "");
             return follow(ended, "closing the channel to", self->peer().name);
           })
      .def("send", send, any, flag, flag, flag, flag, any, flag)
      .def("receive", receive, any, flag, flag, flag, any, any, flag)
      .def("claim", claim, flag, flag, any, flag)
      .def("probe", probe)
      .def("raise_unseen",
           [](Self self, bool all) {
             using enum UnseenFailures::Scope;
             BufferRef::collect();
             titled("closing the channel to", self->peer().name,
                    [&] { require(self->failures()->take(all ? kAll : kUsual)); });
           })
      .def("dismiss_failures",
           [](Self self) {
             if (!self.inherited()) self->failures()->dismiss();
           })
      .def("hang_up", [](Self self) {
        if (self.inherited()) return false;
        ProgressGuard guard(*self);
        self->hang_up();
        guard.turn();
        return true;
      });
}

}  // namespace ferry::python
