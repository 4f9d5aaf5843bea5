// The rounds of collective calls, on channels. A call takes the GIL back only for a long wait.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "collectives/reducer.hpp"
#include "python/dense_tensor.hpp"
#include "python/exchange.hpp"

namespace ferry::python {
namespace {

class ChannelRounds final : public Rounds {
 public:
  ChannelRounds(size_t rank, size_t size, uint8_t space, uint64_t opening_tag, uint64_t data_tag)
      : Rounds(rank, size), opening_{space, opening_tag}, data_{space, data_tag}, channels_(size) {}

  void add_channel(size_t peer, const ChannelHandle& channel) {
    channels_.at(peer) = channel.shared();
  }

  void begin(nb::handle timeout) {
    progress = {};
    timeout_ = timeout_from(timeout, kForever);
    began_ = now();
  }

  void count(Series& series, Code code) { series.record(code, progress.received, now() - began_); }

  Reducer reducer{*this};

 private:
  void exchange(Phase phase, std::span<const Part> sends, std::span<Part> receives) override {
    auto params_of = [&](const Part& part) {
      MessageOp::Params params{phase == Phase::kOpening ? opening_ : data_, {}, timeout_};
      params.layout.reserve(2);
      if (!part.header.empty())
        params.layout.append(Span::contiguous(part.header.data(), part.header.size()));
      params.layout.append(Span::contiguous(part.bytes.data(), part.bytes.size()));
      return params;
    };
    Exchange all;
    for (const Part& part : sends) all.add_send(channel_of(part), params_of(part));
    for (const Part& part : receives) all.add_receive(channel_of(part), params_of(part));
    try {
      if (!all.start()) with_gil([&] { all.finish(); });
    } catch (const Error&) {
      if (std::optional<size_t> at = all.culprit())
        progress.culprit = *at < sends.size() ? sends[*at].peer : receives[*at - sends.size()].peer;
      throw;
    }
    for (size_t i = 0; i < receives.size(); ++i)
      receives[i].arrived = all.ops()[sends.size() + i]->nbytes();
  }

  const std::shared_ptr<Channel>& channel_of(const Part& part) {
    const std::shared_ptr<Channel>& channel = channels_.at(part.peer);
    if (channel && !channel->closing()) return channel;
    progress.culprit = part.peer;
    throw Error(Code::kClosed, "the channel is closed");
  }

  const MatchKey opening_, data_;
  std::vector<std::shared_ptr<Channel>> channels_;
  Duration timeout_ = kForever;
  Instant began_;
};

using RoundsHandle = const Handle<ChannelRounds>&;

// The buffers of one call, which pending sends and receives must keep clear of.
class Operands {
 public:
  Operands() { BufferRef::collect(); }

  Bytes add(nb::handle buffer, bool reads, bool writes) {
    std::span<const std::byte> bytes = buffer_ref_.borrow_items<std::byte>(buffer);
    return add({const_cast<std::byte*>(bytes.data()), bytes.size()}, reads, writes);
  }

  Bytes add(Bytes bytes, bool reads, bool writes) {
    Layout layout;
    layout.append(Span::contiguous(bytes.data(), bytes.size()));
    if (reads) buffer_ref_.use_for_message(layout, false);
    if (writes) buffer_ref_.use_for_message(layout, true);
    return bytes;
  }

  std::vector<Bytes> add_sources(const nb::list& buffers) {
    std::vector<Bytes> all;
    for (nb::handle buffer : buffers) all.push_back(add(buffer, true, false));
    return all;
  }

  // Each message is a peer and a buffer.
  std::vector<Part> add_messages(const nb::list& messages, bool receives) {
    std::vector<Part> parts;
    for (nb::handle message : messages)
      parts.push_back({nb::cast<size_t>(message[0]), add(message[1], !receives, receives)});
    return parts;
  }

 private:
  BufferRef buffer_ref_;
};

std::string_view text_of(const nb::bytes& header) { return {header.c_str(), header.size()}; }

nb::list open_call(RoundsHandle self, const nb::bytes& header, const nb::list& payloads,
                   const std::vector<size_t>& expected) {
  Operands operands;
  std::vector<Bytes> ours = operands.add_sources(payloads);
  std::span<const Bytes> theirs;
  without_gil([&, text = text_of(header)] { theirs = self->open(text, ours, expected); });
  nb::list views;
  for (size_t rank = 0; rank < theirs.size(); ++rank) {
    if (rank == self->rank()) {
      views.append(payloads[rank]);
    } else {
      views.append(view_of_memory(theirs[rank].data(), theirs[rank].size()));
    }
  }
  return views;
}

void transfer_parts(RoundsHandle self, const nb::list& sends, const nb::list& receives) {
  Operands operands;
  std::vector<Part> outgoing = operands.add_messages(sends, false);
  std::vector<Part> incoming = operands.add_messages(receives, true);
  without_gil([&] { self->transfer(outgoing, incoming); });
}

void allreduce(RoundsHandle self, const nb::bytes& header, nb::handle memory,
               const Reduction& reduction) {
  Operands operands;
  Bytes bytes = operands.add(memory, true, true);
  without_gil([&, text = text_of(header)] { self->reducer.allreduce(text, bytes, reduction); });
}

// A whole call, from `begin` to `count`. Returns false, with nothing sent, unless it is a
// `DenseTensor`. `plan_for` takes the dtype, the shape and `op`, and gives the header and
// reduction.
bool allreduce_dense(RoundsHandle self, nb::handle tensor, nb::handle op, nb::handle plan_for,
                     nb::handle timeout, const Handle<Series>& series) {
  self->begin(timeout);
  DenseTensor dense(tensor);
  if (!dense) return false;
  nb::tuple plan(plan_for(dense.dtype(), dense.shape(), op));
  std::string_view header = text_of(nb::cast<nb::bytes>(plan[0]));
  const auto& reduction = nb::cast<const Reduction&>(plan[1]);
  Operands operands;
  Bytes bytes = operands.add(dense.bytes(), true, true);
  dense.hold().begin_write(tensor);
  without_gil([&] { self->reducer.allreduce(header, bytes, reduction); });
  dense.hold().end_write();
  self->count(*series, Code::kOk);
  return true;
}

void reduce_to_root(RoundsHandle self, const nb::bytes& header, nb::handle memory,
                    const Reduction& reduction, size_t root) {
  Operands operands;
  Bytes bytes = operands.add(memory, true, root == self->rank());
  without_gil([&, text = text_of(header)] { self->reducer.reduce(text, bytes, reduction, root); });
}

void reduce_scatter(RoundsHandle self, const nb::bytes& header, nb::handle result,
                    const nb::list& parts, const Reduction& reduction) {
  Operands operands;
  Bytes target = operands.add(result, false, true);
  std::vector<Bytes> sources = operands.add_sources(parts);
  without_gil([&, text = text_of(header)] {
    self->reducer.reduce_scatter(text, target, sources, reduction);
  });
}

}  // namespace

void bind_rounds(nb::module_& module) {
  module.attr("COLLECTIVE_HEADER_BYTES") = Rounds::kHeaderBytes;
  nb::class_<Handle<ChannelRounds>>(module, "Rounds")
      .def(
          "__init__",
          [](Handle<ChannelRounds>* self, size_t rank, size_t size, uint8_t space,
             uint64_t opening_tag, uint64_t data_tag) {
            if (rank >= size) throw Error(Code::kInvalid, "the rank is outside the group");
            new (self)
                Handle(std::make_shared<ChannelRounds>(rank, size, space, opening_tag, data_tag));
          },
          "rank"_a, "size"_a, "space"_a, "opening_tag"_a, "data_tag"_a)
      .def(
          "add_channel",
          [](RoundsHandle self, size_t peer, const ChannelHandle& channel) {
            self->add_channel(peer, channel);
          },
          "peer"_a, "channel"_a)
      .def(
          "begin", [](RoundsHandle self, nb::handle timeout) { self->begin(timeout); }, "timeout"_a)
      .def(
          "count",
          [](RoundsHandle self, const Handle<Series>& series, uint16_t code) {
            self->count(*series, static_cast<Code>(code % kCodeCount));
          },
          "series"_a, "code"_a)
      .def_prop_ro("inline_bytes", [](RoundsHandle self) { return self->inline_bytes(); })
      .def_prop_ro("opened", [](RoundsHandle self) { return self->progress.opened; })
      .def_prop_ro("culprit", [](RoundsHandle self) { return self->progress.culprit; })
      .def_prop_rw(
          "in_step", [](RoundsHandle self) { return self->progress.in_step; },
          [](RoundsHandle self, bool in_step) { self->progress.in_step = in_step; })
      .def("open", open_call, "header"_a, "payloads"_a, "expected"_a)
      .def("transfer", transfer_parts, "sends"_a, "receives"_a)
      .def("allreduce", allreduce, "header"_a, "memory"_a, "reduction"_a)
      .def("allreduce_dense", allreduce_dense, "tensor"_a.none(), "op"_a.none(), "plan_for"_a,
           "timeout"_a, "series"_a)
      .def("reduce", reduce_to_root, "header"_a, "memory"_a, "reduction"_a, "root"_a)
      .def("reduce_scatter", reduce_scatter, "header"_a, "result"_a, "parts"_a, "reduction"_a)
      .def("free_scratch", [](RoundsHandle self) {
        if (!self.inherited()) self->reducer.free_scratch();
      });
}

}  // namespace ferry::python
