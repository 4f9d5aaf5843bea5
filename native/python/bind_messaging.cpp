#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "messaging/attention.hpp"
#include "messaging/listener.hpp"
#include "messaging/switchboard.hpp"
#include "python/pending.hpp"

namespace ferry::python {
namespace {

// How long a task may go on from one message to the next before its event loop gets a turn.
constexpr Duration kSlice = std::chrono::microseconds(250);

constexpr const char* kSending = "send to";
constexpr const char* kReceiving = "receive from";

// What a verb returns: a `Posted`, the size, or the size only if that takes no time.
enum class Manner { kStart, kBlock, kAwait };

// A send or a receive in the background.
class Posted : public Pending {
 public:
  Posted(const std::shared_ptr<Post>& post, const char* action, std::string peer,
         std::unique_ptr<Loan> loan)
      : Pending(post, action, std::move(peer), std::move(loan)) {}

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
    Loan loan;
    Layout filled = destination.is_none() ? Layout() : loan.borrow(destination, {});
    without_gil([&] { received().give_back(filled); });
  }

 private:
  Post& succeeded() {
    if (!operation().done() || !operation().outcome().ok()) {
      throw Error(Code::kInvalid, "the operation has not succeeded");
    }
    return static_cast<Post&>(operation());
  }

  Receive& received() { return dynamic_cast<Receive&>(succeeded()); }

  bool spent_ = false;
};

// Hangs up when Python drops it.
struct Owned : Handle<Channel> {
  using Handle::Handle;
  Owned(Owned&& other) : Handle(std::move(other)) {}
  ~Owned() {
    if (!inherited() && shared()) shared()->hang_up();
  }
};

// Ctrl-C cancels what is waited for, so each waiter gets an operation of its own.
Pending follow(const std::shared_ptr<Operation>& source, const char* action, std::string subject) {
  auto follower = std::make_shared<Operation>();
  source->when_done([source, follower] { follower->finish(source->outcome()); });
  return Pending(follower, action, std::move(subject));
}

Post::Terms terms_for(const Channel* channel, Loan& loan, nb::handle buffers, Loan::Terms borrowing,
                      Label label, nb::handle timeout) {
  Loan::collect();
  if (channel && channel->hung_up()) throw Error(Code::kClosed, "the channel is closed");
  Post::Terms terms{label, loan.borrow(buffers, borrowing)};
  if (borrowing.writable) terms.layout.require_disjoint();
  if (!timeout.is_none()) terms.timeout = timeout_from(timeout, kForever);
  return terms;
}

bool loop_needs_a_turn(bool waits) {
  thread_local Instant last_turn;
  Instant time = now();
  if (!waits && time - last_turn < kSlice) return false;
  last_turn = time;
  return true;
}

void begin(Post& post, Manner manner) {
  Attention attention(post);
  auto start = [&] { attention.start(); };
  post.terms().layout.nbytes() <= kMaxEagerBytes ? start() : without_gil(start);
  if (post.done() || manner == Manner::kStart) return;
  if (manner == Manner::kBlock) {
    without_gil([&] { Attention::poll({&attention, 1}, now() + kSignalCheck); });
  } else if (attention.worth_a_brief_poll()) {
    without_gil([&] { attention.poll_briefly(); });
  }
}

nb::object run(const std::shared_ptr<Post>& post, const char* action, std::unique_ptr<Loan> loan,
               Manner manner) {
  begin(*post, manner);
  bool succeeded = post->done() && post->outcome().ok();
  if (manner == Manner::kBlock) {
    if (!succeeded) await(*post);
  } else if (manner == Manner::kStart || loop_needs_a_turn(!succeeded)) {
    return nb::cast(Posted(post, action, post->channel()->peer().name, std::move(loan)));
  }
  return nb::int_(post->nbytes());
}

nb::object send(const Owned& self, nb::handle buffers, uint8_t space, uint64_t tag, uint8_t form,
                nb::bytes note, nb::handle timeout, int manner) {
  return titled(kSending, self->peer().name, [&] {
    if (note.size() > kMaxNoteBytes) {
      throw Error(Code::kInvalid, "describing these buffers takes more than 8 MiB");
    }
    auto loan = std::make_unique<Loan>();
    Loan::Terms borrowing{.lasting = Manner(manner) != Manner::kBlock};
    Post::Terms terms = terms_for(&*self, *loan, buffers, borrowing, {space, tag}, timeout);
    auto post = std::make_shared<Send>(self.shared(), std::move(terms), form, as_string(note));
    return run(post, kSending, std::move(loan), Manner(manner));
  });
}

nb::object receive(const Owned& self, nb::handle buffers, uint8_t space, uint64_t tag, bool drops,
                   Posted* claim, nb::handle timeout, int manner) {
  return titled(kReceiving, self->peer().name, [&] {
    auto loan = std::make_unique<Loan>();
    Label label = claim ? claim->message().label : Label{space, tag};
    Loan::Terms borrowing{.writable = true, .lasting = Manner(manner) != Manner::kBlock};
    Post::Terms terms = terms_for(&*self, *loan, buffers, borrowing, label, timeout);
    auto post = std::make_shared<Receive>(self.shared(), self->mailbox_for(label), std::move(terms),
                                          drops ? Receive::Mode::kFillOrDrop : Receive::Mode::kFill,
                                          claim ? claim->spend() : nullptr);
    return run(post, kReceiving, std::move(loan), Manner(manner));
  });
}

Posted claim(const Owned& self, uint8_t space, uint64_t tag, nb::handle timeout, int manner) {
  return titled(kReceiving, self->peer().name, [&] {
    Loan nothing;
    Label label{space, tag};
    auto post = std::make_shared<Receive>(
        self.shared(), self->mailbox_for(label),
        terms_for(&*self, nothing, nb::tuple(), {}, label, timeout), Receive::Mode::kClaim);
    begin(*post, Manner(manner));
    return Posted(post, kReceiving, self->peer().name, nullptr);
  });
}

std::optional<uint64_t> probe(const Owned& self, uint8_t space, uint64_t tag) {
  if (self->hung_up()) throw Error(Code::kClosed, "the channel is closed");
  Attention(*self).turn();
  auto message = self->mailbox_for({space, tag})->peek({space, tag});
  return message ? std::optional(message->nbytes) : std::nullopt;
}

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

  void add(const Owned& channel, nb::handle buffers, bool receives) {
    Post::Terms terms = titled(receives ? kReceiving : kSending, channel->peer().name, [&] {
      return terms_for(&*channel, loan_, buffers, {.writable = receives}, label_, timeout_);
    });
    if (receives) {
      posts_.push_back(std::make_shared<Receive>(channel.shared(), channel->mailbox_for(label_),
                                                 std::move(terms), Receive::Mode::kFill));
    } else {
      posts_.push_back(std::make_shared<Send>(channel.shared(), std::move(terms), 0, ""));
    }
  }

  // The first failure cancels the rest, since they may depend on it.
  void run() {
    started_ = true;
    without_gil([&] {
      std::vector<Attention> all;
      all.reserve(posts_.size());
      for (const auto& post : posts_) all.emplace_back(*post);
      for (Attention& each : all) each.start();
      if (!succeeded()) Attention::poll(all, now() + kSignalCheck);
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
  Loan loan_;
  std::vector<std::shared_ptr<Post>> posts_;
  std::optional<size_t> culprit_;
  bool started_ = false;
};

uint64_t exchange(const Owned& self, nb::handle source, const Owned& other, nb::handle destination,
                  uint8_t space, uint64_t tag, nb::handle timeout) {
  Exchange both({space, tag}, timeout);
  both.add(self, source, false);
  both.add(other, destination, true);
  auto& receive = static_cast<Receive&>(*both.posts().back());
  try {
    both.run();
  } catch (...) {
    // The caller never learns of a message that came while the send was failing.
    if (receive.done() && receive.outcome().ok())
      without_gil([&] { receive.give_back(receive.terms().layout); });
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
        all.add(nb::cast<const Owned&>(channel), buffers, receiving);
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
  Post::Terms terms = terms_for(nullptr, *loan, buffers, {.writable = true, .lasting = true},
                                {Label::kPooled, tag}, nb::none());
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

void bind_messaging(nb::module_& module) {
  auto any = nb::arg().none();
  auto flag = nb::arg();
  module.attr("POOLED") = Label::kPooled;
  module.attr("ACTIVE") = Label::kActive;

  module.def("exchange_all", exchange_all, flag, flag, flag, flag, flag, any, flag);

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
      .def_prop_ro("stream",
                   [](Self self) { return kTransportNames[static_cast<int>(self->peer().stream)]; })
      .def_prop_ro("why_not_pulled", [](Self self) { return self->peer().why_not_pulled; })
      .def_prop_ro("why_no_cma", [](Self self) { return self->why_no_cma(); })
      .def_prop_ro("closed",
                   [](Self self) {
                     return self.inherited() || self->hung_up() || self->stopped()->closed();
                   })
      .def("opened",
           [](Self self) { return follow(self->opened(), "connecting to", self->peer().name); })
      .def("stopped", [](Self self) { return follow(self->stopped(), "", ""); })
      .def("ended",
           [](Self self) {
             return follow(self->ended(), "closing the channel to", self->peer().name);
           })
      .def("send", send, any, flag, flag, flag, flag, any, flag)
      .def("receive", receive, any, flag, flag, flag, any, any, flag)
      .def("claim", claim, flag, flag, any, flag)
      .def("probe", probe)
      .def("exchange", exchange, any, flag, any, flag, flag, any)
      .def("hang_up", [](Self self) {
        if (self.inherited()) return false;
        Attention attention(*self);
        self->hang_up();
        attention.turn();
        return true;
      });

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
