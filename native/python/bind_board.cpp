// A reader's side of a region's board, and of leases.

#include "python/arrays.hpp"
#include "python/pending.hpp"
#include "rma/remote.hpp"

namespace ferry::python {
namespace {

Pending ask_owner(const Handle<Remote>& remote, Op op, uint64_t argument, std::string body,
                  Duration timeout) {
  const std::shared_ptr<Peer>& peer = remote->peer();
  Request request{.op = op, .region = remote->key(), .argument = argument};
  auto call = std::make_shared<Call>(peer, timeout, request, std::move(body));
  without_gil([&] { peer->submit(call, {}, Peer::Start::kNow); });
  return Pending(call, "request to", peer->target().name);
}

// The region's memory where this process has mapped it, or None.
nb::object mapping_of(const Handle<Remote>& remote) {
  std::shared_ptr<const CopySource> source = remote->read_path().source;
  if (!source || source->foreign != kHere || source->gate) return nb::none();
  const Layout& layout = source->layout;
  if (layout.size() != 1 || layout.on_device() || !layout[0].axes.empty()) return nb::none();
  return nb::cast(bytes_held_by(source, layout[0].base, layout.nbytes()));
}

}  // namespace

void bind_board(nb::module_& module) {
  using Self = const Handle<Remote>&;

  module.def(
      "watch_board",
      [](Self remote, uint64_t seen, uint32_t wait_ms, nb::handle timeout) {
        Duration limit = timeout_from(timeout, kForever) + std::chrono::milliseconds(wait_ms);
        // The owner looks at the time twice a second.
        if (wait_ms > 0) limit += std::chrono::seconds(1);
        return ask_owner(remote, Op::kWatch, seen, std::string(bytes_of(wait_ms)), limit);
      },
      "remote"_a, "seen"_a, "wait_ms"_a, "timeout"_a);
  module.def(
      "leave_note",
      [](Self remote, uint64_t seen, nb::bytes note, nb::handle timeout) {
        return ask_owner(remote, Op::kLeaveNote, seen, as_string(note),
                         timeout_from(timeout, kForever));
      },
      "remote"_a, "seen"_a, "note"_a, "timeout"_a);
  module.def(
      "list_notes",
      [](Self remote, nb::handle timeout) {
        return ask_owner(remote, Op::kListNotes, 0, {}, timeout_from(timeout, kForever));
      },
      "remote"_a, "timeout"_a);
  module.def(
      "lease",
      [](Self remote, bool takes, nb::handle timeout) {
        return ask_owner(remote, Op::kLease, takes, {}, timeout_from(timeout, kForever));
      },
      "remote"_a, "takes"_a, "timeout"_a);
  module.def(
      "reply_to",
      [](Pending& request) {
        request.wait(nb::none());
        const Response& response = dynamic_cast<Call&>(request.operation()).response();
        return nb::make_tuple(response.value, as_bytes(response.body));
      },
      "request"_a);
  module.def(
      "decode_notes",
      [](nb::bytes encoded) {
        nb::list notes;
        for (const Board::Note& note : Board::decode(as_string(encoded)))
          notes.append(nb::make_tuple(as_bytes(note.text), note.age_ms / 1e3));
        return notes;
      },
      "encoded"_a);
  module.def("mapping_of", mapping_of, "remote"_a);
  module.def(
      "count_read",
      [](Self remote, uint64_t nbytes) {
        if (Transport transport = remote->transport())
          remote->peer()->count(PeerSeries::kRead, transport, Code::kOk, nbytes, {});
      },
      "remote"_a, "nbytes"_a);
}

}  // namespace ferry::python
