#include "memory/overlap.hpp"
#include "net/progress_guard.hpp"
#include "python/posts.hpp"

namespace ferry::python {
namespace {

// Sends and receives that one thread starts together and waits for.
class Exchange {
 public:
  Exchange(Label label, nb::handle timeout) : label_(label), timeout_(timeout) {}
  Exchange(const Exchange&) = delete;
  // If a later one could not be added, these never started, and their channels still count them.
  ~Exchange() {
    if (started_) return;
    for (const auto& post : posts_) post->finish({Code::kCancelled, "it never started"});
  }

  Post::Params borrow(const Owned& channel, nb::handle buffers, bool receives) {
    return titled(receives ? kReceiving : kSending, channel->peer().name, [&] {
      return params_for(&*channel, buffer_ref_, buffers, {.writable = receives}, label_, timeout_);
    });
  }

  // Has the terms name a private copy of their bytes.
  void stage(Post::Params& params) {
    without_gil([&] { staged_ = copy_of_bytes(params.layout); });
    Layout source = std::exchange(params.layout, {});
    for (size_t i = 0; i < source.size(); ++i) {
      Span copy = Span::contiguous(staged_.get() + source.start_of(i), source[i].nbytes);
      copy.dtype = source[i].dtype;
      params.layout.append(std::move(copy));
    }
  }

  void add(const Owned& channel, Post::Params params, bool receives) {
    if (receives) {
      posts_.push_back(std::make_shared<Receive>(channel.shared(), channel->mailbox_for(label_),
                                                 std::move(params), Receive::Mode::kFill));
    } else {
      posts_.push_back(std::make_shared<Send>(channel.shared(), std::move(params), 0, ""));
    }
  }

  // The first failure cancels the rest, since they may depend on it.
  void run() {
    started_ = true;
    without_gil([&] {
      std::vector<ProgressGuard> all;
      all.reserve(posts_.size());
      for (const auto& post : posts_) all.push_back(post->guard());
      for (size_t i = 0; i < all.size(); ++i) posts_[i]->start_under(all[i]);
      if (!succeeded()) ProgressGuard::poll(all, now() + kSignalCheck);
    });
    if (succeeded()) return;
    auto left = std::make_shared<std::atomic<size_t>>(posts_.size());
    auto over = std::make_shared<Operation>();
    try {
      for (const auto& post : posts_) {
        post->when_done([=] {
          if (!post->outcome().ok() || --*left == 0) over->finish({});
        });
      }
      await(*over);
      for (const auto& post : posts_) {
        if (!post->done() || post->outcome().ok()) continue;
        culprit_ = &post - posts_.data();
        titled(dynamic_cast<Send*>(post.get()) ? kSending : kReceiving,
               post->channel()->peer().name, [&] { throw Error(post->outcome()); });
      }
    } catch (...) {
      for (const auto& post : posts_) cancel(*post);
      throw;
    }
  }

  const std::vector<std::shared_ptr<Post>>& posts() const { return posts_; }
  // After a failure, the index of the post that failed or could not be added.
  size_t culprit() const { return culprit_.value_or(posts_.size()); }

 private:
  bool succeeded() const {
    return std::ranges::all_of(posts_,
                               [](auto& post) { return post->done() && post->outcome().ok(); });
  }

  const Label label_;
  const nb::handle timeout_;
  BufferRef buffer_ref_;
  std::shared_ptr<std::byte> staged_;
  std::vector<std::shared_ptr<Post>> posts_;
  std::optional<size_t> culprit_;
  bool started_ = false;
};

uint64_t exchange(const Owned& channel, nb::handle source, const Owned& other,
                  nb::handle destination, uint8_t space, uint64_t tag, nb::handle timeout) {
  Exchange both({space, tag}, timeout);
  Post::Params sending = both.borrow(channel, source, false);
  Post::Params receiving = both.borrow(other, destination, true);
  if (overlap(sending.layout, receiving.layout)) both.stage(sending);
  both.add(channel, std::move(sending), false);
  both.add(other, std::move(receiving), true);
  auto& receive = static_cast<Receive&>(*both.posts().back());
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
        const auto& owned = nb::cast<const Owned&>(channel);
        all.add(owned, all.borrow(owned, buffers, receiving), receiving);
      }
    }
    all.run();
  } catch (const Error&) {
    if (all.culprit() < keys.size()) failed.append(keys[all.culprit()]);
    throw;
  }
  nb::list sizes;
  for (size_t i = sends.size(); i < keys.size(); ++i) sizes.append(all.posts()[i]->nbytes());
  return sizes;
}

}  // namespace

void bind_exchange(nb::module_& module) {
  auto any = nb::arg().none();
  auto flag = nb::arg();
  module.def("exchange", exchange, flag, any, flag, any, flag, flag, any);
  module.def("exchange_all", exchange_all, flag, flag, flag, flag, flag, any, flag);
}

}  // namespace ferry::python
