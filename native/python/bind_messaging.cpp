#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "python/message_ops.hpp"
#include "python/transports.hpp"

namespace ferry::python {
namespace {

// How long a task may go on from one message to the next before its event loop gets a turn.
constexpr Duration kSlice = std::chrono::microseconds(250);

// What a verb returns: a `PendingMessageOp`, the size, or the size only if that takes no time.
enum class CompletionMode { kStart, kBlock, kAwait };

bool loop_needs_a_turn(bool waits) {
  thread_local Instant last_turn;
  Instant time = now();
  if (!waits && time - last_turn < kSlice) return false;
  last_turn = time;
  return true;
}

void begin(MessageOp& op, CompletionMode completion) {
  ProgressGuard guard = op.guard();
  auto start = [&] { op.start_under(guard); };
  const Layout& layout = op.params().layout;
  layout.nbytes() <= kMaxEagerBytes && !layout.on_device() ? start() : without_gil(start);
  if (op.done() || completion == CompletionMode::kStart) return;
  if (completion == CompletionMode::kBlock) {
    op.stop_polling();
    without_gil([&] { ProgressGuard::poll({&guard, 1}, now() + kSignalCheck); });
  } else if (op.channel()->worth_a_brief_poll(op)) {
    without_gil([&] { op.channel()->poll_briefly(op, guard); });
  }
}

nb::object run(const std::shared_ptr<MessageOp>& op, const char* action,
               std::unique_ptr<BufferRef> buffer_ref, CompletionMode completion) {
  begin(*op, completion);
  bool succeeded = op->done() && op->outcome().ok();
  if (completion == CompletionMode::kBlock) {
    if (!succeeded) await(*op);
  } else if (completion == CompletionMode::kStart || loop_needs_a_turn(!succeeded)) {
    return nb::cast(
        PendingMessageOp(op, action, op->channel()->peer().name, std::move(buffer_ref)));
  }
  return nb::int_(op->nbytes());
}

nb::object send(const ChannelHandle& self, nb::handle buffers, uint8_t space, uint64_t tag,
                uint8_t form, nb::bytes note, nb::handle timeout, int completion) {
  return titled(kSending, self->peer().name, [&] {
    if (note.size() > kMaxNoteBytes) {
      throw Error(Code::kInvalid, "describing these buffers takes more than 8 MiB");
    }
    auto buffer_ref = std::make_unique<BufferRef>();
    MessageOp::Params params = params_for(&*self, *buffer_ref, buffers, {}, {space, tag}, timeout);
    auto op = std::make_shared<Send>(self.shared(), std::move(params), form, as_string(note));
    if (CompletionMode(completion) == CompletionMode::kStart)
      op->report_failure_to(self->failures());
    return run(op, kSending, std::move(buffer_ref), CompletionMode(completion));
  });
}

nb::object receive(const ChannelHandle& self, nb::handle buffers, uint8_t space, uint64_t tag,
                   int mode, PendingMessageOp* claim, nb::handle timeout, int completion) {
  return titled(kReceiving, self->peer().name, [&] {
    auto buffer_ref = std::make_unique<BufferRef>();
    MatchKey key = claim ? claim->message().key : MatchKey{space, tag};
    MessageOp::Params params =
        params_for(&*self, *buffer_ref, buffers, {.writable = true}, key, timeout);
    auto op = std::make_shared<Receive>(self.shared(), self->matcher_for(key), std::move(params),
                                        Receive::Mode(mode), claim ? claim->spend() : nullptr);
    return run(op, kReceiving, std::move(buffer_ref), CompletionMode(completion));
  });
}

PendingMessageOp claim(const ChannelHandle& self, uint8_t space, uint64_t tag, nb::handle timeout,
                       int completion) {
  return titled(kReceiving, self->peer().name, [&] {
    BufferRef nothing;
    MatchKey key{space, tag};
    auto op = std::make_shared<Receive>(self.shared(), self->matcher_for(key),
                                        params_for(&*self, nothing, nb::tuple(), {}, key, timeout),
                                        Receive::Mode::kClaim);
    begin(*op, CompletionMode(completion));
    return PendingMessageOp(op, kReceiving, self->peer().name, nullptr);
  });
}

std::optional<uint64_t> probe(const ChannelHandle& self, uint8_t space, uint64_t tag) {
  if (self->closing()) throw Error(Code::kClosed, "the channel is closed");
  ProgressGuard(*self).turn();
  auto message = self->matcher_for({space, tag})->peek({space, tag});
  return message ? std::optional(message->nbytes) : std::nullopt;
}

}  // namespace

void bind_messaging(nb::module_& module) {
  module.attr("POOLED") = MatchKey::kPooled;
  module.attr("ACTIVE") = MatchKey::kActive;

  nb::class_<PendingMessageOp, Pending>(module, "PendingMessageOp")
      .def_prop_ro("nbytes", &PendingMessageOp::nbytes)
      .def_prop_ro("form", [](PendingMessageOp& self) { return self.message().form; })
      .def_prop_ro("note", [](PendingMessageOp& self) { return as_bytes(self.message().note); })
      .def("undo", &PendingMessageOp::undo, "destination"_a.none());

  using Self = const ChannelHandle&;
  nb::class_<ChannelHandle>(module, "Channel")
      .def_prop_ro("peer", [](Self self) { return self->peer().name; })
      .def_prop_ro("listener", [](Self self) { return as_bytes(bytes_of(self->peer().listener)); })
      .def_prop_ro("peer_transports", [](Self self) { return self->peer().transports.bits; })
      .def_prop_ro("encrypted", [](Self self) { return self->peer().encrypted; })
      .def_prop_ro("stream", [](Self self) { return self->stream()->name; })
      .def("path",
           [](Self self) {
             auto [transport, passed_over] = self->path();
             return nb::make_tuple(transport->name, by_name(passed_over));
           })
      .def_prop_ro("closed",
                   [](Self self) {
                     return self.inherited() || self->closing() || self->stopped()->closed();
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
      .def("send", send, "buffers"_a.none(), "space"_a, "tag"_a, "form"_a, "note"_a,
           "timeout"_a.none(), "completion"_a)
      .def("receive", receive, "buffers"_a.none(), "space"_a, "tag"_a, "mode"_a, "claim"_a.none(),
           "timeout"_a.none(), "completion"_a)
      .def("claim", claim, "space"_a, "tag"_a, "timeout"_a.none(), "completion"_a)
      .def("probe", probe, "space"_a, "tag"_a)
      .def(
          "raise_unseen",
          [](Self self, bool all) {
            using enum UnseenFailures::Scope;
            BufferRef::collect();
            titled("closing the channel to", self->peer().name,
                   [&] { require(self->failures()->take(all ? kAll : kUsual)); });
          },
          "even_with_handles"_a)
      .def("dismiss_failures",
           [](Self self) {
             if (!self.inherited()) self->failures()->dismiss();
           })
      .def("begin_close", [](Self self) {
        if (self.inherited()) return false;
        ProgressGuard guard(*self);
        self->begin_close();
        guard.turn();
        return true;
      });
}

}  // namespace ferry::python
