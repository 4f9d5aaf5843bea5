#pragma once

// Channels and their messages, as Python holds them.

#include "messaging/channel.hpp"
#include "python/pending.hpp"

namespace ferry::python {

inline constexpr const char* kSending = "send to";
inline constexpr const char* kReceiving = "receive from";

// A send or a receive in the background.
class PendingMessageOp : public Pending {
 public:
  PendingMessageOp(const std::shared_ptr<MessageOp>& op, const char* action, std::string peer,
                   std::unique_ptr<BufferRef> buffer_ref)
      : Pending(op, action, std::move(peer), std::move(buffer_ref)) {}

  uint64_t nbytes() { return succeeded().nbytes(); }
  const Message& message() { return *received().message(); }

  // A claimed message passes to the receive that is given it.
  std::shared_ptr<Message> spend() {
    std::shared_ptr<Message> message = received().message();
    if (std::exchange(spent_, true)) throw Error(Code::kInvalid, "the message has been received");
    return message;
  }

  // Cancels a receive so that it consumes nothing, even if it has just succeeded.
  void undo(nb::handle destination) {
    cancel();
    if (!operation().outcome().ok() || std::exchange(spent_, true)) return;
    BufferRef buffer_ref;
    Layout filled = destination.is_none() ? Layout() : buffer_ref.borrow(destination, {});
    without_gil([&] { received().give_back(filled); });
  }

 private:
  MessageOp& succeeded() {
    if (!operation().done() || !operation().outcome().ok()) {
      throw Error(Code::kInvalid, "the operation has not succeeded");
    }
    return static_cast<MessageOp&>(operation());
  }

  Receive& received() { return dynamic_cast<Receive&>(succeeded()); }

  bool spent_ = false;
};

// Starts closing the channel when Python drops the handle.
struct ChannelHandle : Handle<Channel> {
  using Handle::Handle;
  ChannelHandle(ChannelHandle&& other) : Handle(std::move(other)) {}
  ~ChannelHandle() {
    if (!inherited() && shared()) shared()->begin_close();
  }
};

// Ctrl-C cancels what is waited for, so each waiter gets an operation of its own.
inline Pending follow(const std::shared_ptr<Operation>& source, const char* action,
                      std::string subject) {
  auto follower = std::make_shared<Operation>();
  if (source->report()) follower->report_failure_to(nullptr, source->report());
  source->when_done([source, follower] { follower->finish(source->outcome()); });
  return Pending(follower, action, std::move(subject));
}

inline MessageOp::Params params_for(const Channel* channel, BufferRef& buffer_ref,
                                    nb::handle buffers, BufferRef::Params borrowing, MatchKey key,
                                    nb::handle timeout) {
  BufferRef::collect();
  if (channel && channel->closing()) throw Error(Code::kClosed, "the channel is closed");
  MessageOp::Params params{key};
  if (!timeout.is_none()) params.timeout = borrowing.timeout = timeout_from(timeout, kForever);
  borrowing.ready = &params.ready;
  params.layout = buffer_ref.borrow(buffers, borrowing);
  if (borrowing.writable) params.layout.require_disjoint();
  // Borrowing may have released the GIL, and a send that ended meanwhile is in nobody's way.
  BufferRef::collect();
  buffer_ref.use_for_message(params.layout, borrowing.writable);
  return params;
}

}  // namespace ferry::python
