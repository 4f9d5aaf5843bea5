#include "memory/overlap.hpp"
#include "python/exchange.hpp"

namespace ferry::python {
namespace {

// Points `params` at a private copy of its bytes, and returns that.
std::shared_ptr<std::byte> stage(MessageOp::Params& params) {
  std::shared_ptr<std::byte> staged;
  if (params.ready) await(*params.ready);
  without_gil([&] { staged = copy_of_bytes(params.layout); });
  Layout source = std::exchange(params.layout, {});
  for (size_t i = 0; i < source.size(); ++i) {
    Span copy = Span::contiguous(staged.get() + source.start_of(i), source[i].nbytes);
    copy.dtype = source[i].dtype;
    params.layout.append(std::move(copy));
  }
  return staged;
}

uint64_t exchange(const ChannelHandle& channel, nb::handle source, const ChannelHandle& other,
                  nb::handle destination, uint8_t space, uint64_t tag, nb::handle timeout) {
  BufferRef buffer_ref;
  auto borrow = [&](const ChannelHandle& with, nb::handle buffers, bool receives) {
    return titled(receives ? kReceiving : kSending, with->peer().name, [&] {
      return params_for(&*with, buffer_ref, buffers, {.writable = receives}, {space, tag}, timeout);
    });
  };
  MessageOp::Params sending = borrow(channel, source, false);
  MessageOp::Params receiving = borrow(other, destination, true);
  auto staged = overlap(sending.layout, receiving.layout) ? stage(sending) : nullptr;
  Exchange both;
  both.add_send(channel.shared(), std::move(sending));
  both.add_receive(other.shared(), std::move(receiving));
  auto& receive = static_cast<Receive&>(*both.ops().back());
  try {
    bool succeeded = false;
    without_gil([&] { succeeded = both.start(); });
    if (!succeeded) both.finish();
  } catch (...) {
    // The caller never learns of a message that came while the send was failing.
    if (receive.done() && receive.outcome().ok())
      without_gil([&] { receive.give_back(receive.params().layout); });
    throw;
  }
  return receive.nbytes();
}

}  // namespace

void bind_exchange(nb::module_& module) {
  module.def("exchange", exchange, "channel"_a, "source"_a.none(), "other"_a,
             "destination"_a.none(), "space"_a, "tag"_a, "timeout"_a.none());
}

}  // namespace ferry::python
