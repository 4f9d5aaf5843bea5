#pragma once

#include "python/message_ops.hpp"

namespace ferry::python {

// Sends and receives that one thread starts together and waits for. Only `finish` needs the GIL.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  // If adding an operation failed, the earlier ones never started, yet their channels count them.
  ~Exchange() {
    if (started_) return;
    for (const auto& op : ops_) op->finish({Code::kCancelled, "it never started"});
  }

  void add_send(const std::shared_ptr<Channel>& channel, MessageOp::Params params) {
    ops_.push_back(std::make_shared<Send>(channel, std::move(params), 0, ""));
  }

  void add_receive(const std::shared_ptr<Channel>& channel, MessageOp::Params params) {
    const std::shared_ptr<TagMatcher>& matcher = channel->matcher_for(params.key);
    ops_.push_back(
        std::make_shared<Receive>(channel, matcher, std::move(params), Receive::Mode::kFill));
  }

  // Starts them all, and polls for a moment. Unless they have succeeded by then, call `finish`.
  bool start() {
    started_ = true;
    std::vector<ProgressGuard> all;
    all.reserve(ops_.size());
    for (const auto& op : ops_) all.push_back(op->guard());
    for (size_t i = 0; i < all.size(); ++i) ops_[i]->start_under(all[i]);
    if (!succeeded()) ProgressGuard::poll(all, now() + kSignalCheck);
    return succeeded();
  }

  // The first failure cancels the rest, since they may depend on it.
  void finish() {
    try {
      auto left = std::make_shared<std::atomic<size_t>>(ops_.size());
      auto over = std::make_shared<Operation>();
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
  // The index of the operation whose failure `finish` has thrown.
  std::optional<size_t> culprit() const { return culprit_; }

 private:
  bool succeeded() const {
    return std::ranges::all_of(ops_, [](auto& op) { return op->done() && op->outcome().ok(); });
  }

  std::vector<std::shared_ptr<MessageOp>> ops_;
  std::optional<size_t> culprit_;
  bool started_ = false;
};

}  // namespace ferry::python
