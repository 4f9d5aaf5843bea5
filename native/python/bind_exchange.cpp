#include "memory/overlap.hpp"
#include "net/progress_guard.hpp"
#include "python/message_ops.hpp"

namespace ferry::python {
namespace {

// Sends and receives that one thread starts together and waits for.
class Exchange {
 public:
  Exchange(MatchKey key, nb::handle timeout) : key_(key), timeout_(timeout) {}
  Exchange(const Exchange&) = delete;
  // If adding an operation failed, the earlier ones never started, yet their channels count them.
  ~Exchange() {
    if (started_) return;
    for (const auto& op : ops_) op->finish({Code::kCancelled, "it never started"});
  }

  MessageOp::Params borrow(const ChannelHandle& channel, nb::handle buffers, bool receives) {
    return titled(receives ? kReceiving : kSending, channel->peer().name, [&] {
      return params_for(&*channel, buffer_ref_, buffers, {.writable = receives}, key_, timeout_);
    });
  }

  // Points `params` at a private copy of its bytes.
  void stage(MessageOp::Params& params) {
    without_gil([&] { staged_ = copy_of_bytes(params.layout); });
    Layout source = std::exchange(params.layout, {});
    for (size_t i = 0; i < source.size(); ++i) {
      Span copy = Span::contiguous(staged_.get() + source.start_of(i), source[i].nbytes);
      copy.dtype = source[i].dtype;
      params.layout.append(std::move(copy));
    }
  }

  void add(const ChannelHandle& channel, MessageOp::Params params, bool receives) {
    if (receives) {
      ops_.push_back(std::make_shared<Receive>(channel.shared(), channel->matcher_for(key_),
                                               std::move(params), Receive::Mode::kFill));
    } else {
      ops_.push_back(std::make_shared<Send>(channel.shared(), std::move(params), 0, ""));
    }
  }

  // The first failure cancels the rest, since they may depend on it.
  void run() {
    started_ = true;
    without_gil([&] {
      std::vector<ProgressGuard> all;
      all.reserve(ops_.size());
      for (const auto& op : ops_) all.push_back(op->guard());
      for (size_t i = 0; i < all.size(); ++i) ops_[i]->start_under(all[i]);
      if (!succeeded()) ProgressGuard::poll(all, now() + kSignalCheck);
    });
    if (succeeded()) return;
    auto left = std::make_shared<std::atomic<size_t>>(ops_.size());
    auto over = std::make_shared<Operation>();
    try {
      for (const auto& op : ops_) {
        op->when_done([=] {
          if (!op->outcome().ok() || --*left == 0) over->finish({});
        });
      }
      await(*over);
      for (const auto& op : ops_) {
        if (!op->done() || op->outcome().ok()) continue;
        culprit_ = &op - ops_.data();
        titled(dynamic_cast<Send*>(op.get()) ? kSending : kReceiving, op->channel()->peer().name,
               [&] { throw Error(op->outcome()); });
      }
    } catch (...) {
      for (const auto& op : ops_) cancel(*op);
      throw;
    }
  }

  const std::vector<std::shared_ptr<MessageOp>>& ops() const { return ops_; }
  // After a failure, the index of the operation that failed or could not be added.
  size_t culprit() const { return culprit_.value_or(ops_.size()); }

 private:
  bool succeeded() const {
    return std::ranges::all_of(ops_, [](auto& op) { return op->done() && op->outcome().ok(); });
  }

  const MatchKey key_;
  const nb::handle timeout_;
  BufferRef buffer_ref_;
  std::shared_ptr<std::byte> staged_;
  std::vector<std::shared_ptr<MessageOp>> ops_;
  std::optional<size_t> culprit_;
  bool started_ = false;
};

uint64_t exchange(const ChannelHandle& channel, nb::handle source, const ChannelHandle& other,
                  nb::handle destination, uint8_t space, uint64_t tag, nb::handle timeout) {
  Exchange both({space, tag}, timeout);
  MessageOp::Params sending = both.borrow(channel, source, false);
  MessageOp::Params receiving = both.borrow(other, destination, true);
  if (overlap(sending.layout, receiving.layout)) both.stage(sending);
  both.add(channel, std::move(sending), false);
  both.add(other, std::move(receiving), true);
  auto& receive = static_cast<Receive&>(*both.ops().back());
  try {
    both.run();
  } catch (...) {
    // The caller never learns of a message that came while the send was failing.
    if (receive.done() && receive.outcome().ok())
      without_gil([&] { receive.give_back(receive.params().layout); });
    throw;
  }
  return receive.nbytes();
}

// Each message is a key of `channels` and buffers. Returns the sizes of those received. The key of
// one that fails is appended to `failed`.
nb::list exchange_all(nb::handle channels, const nb::list& sends, const nb::list& receives,
                      uint8_t space, uint64_t tag, nb::handle timeout, nb::list failed) {
  Exchange all({space, tag}, timeout);
  std::vector<nb::object> keys;
  try {
    for (bool receiving : {false, true}) {
      for (nb::handle message : receiving ? receives : sends) {
        nb::object channel = channels[keys.emplace_back(message[0])], buffers = message[1];
        const auto& owned = nb::cast<const ChannelHandle&>(channel);
        all.add(owned, all.borrow(owned, buffers, receiving), receiving);
      }
    }
    all.run();
  } catch (const Error&) {
    if (all.culprit() < keys.size()) failed.append(keys[all.culprit()]);
    throw;
  }
  nb::list sizes;
  for (size_t i = sends.size(); i < keys.size(); ++i) sizes.append(all.ops()[i]->nbytes());
  return sizes;
}

}  // namespace

void bind_exchange(nb::module_& module) {
  module.def("exchange", exchange, "channel"_a, "source"_a.none(), "other"_a,
             "destination"_a.none(), "space"_a, "tag"_a, "timeout"_a.none());
  module.def("exchange_all", exchange_all, "channels"_a, "sends"_a, "receives"_a, "space"_a,
             "tag"_a, "timeout"_a.none(), "failed"_a);
}

}  // namespace ferry::python
