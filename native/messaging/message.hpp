#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "net/progress_guard.hpp"
#include "wire/channel_frames.hpp"

namespace ferry {

class Channel;
class TagMatcher;

// A message that has arrived: its bytes, or its sender's offer of them.
struct Message {
  ~Message() { release_charge(); }
  // Returns the message's share of the flow-control window to the sender.
  void release_charge();
  // Makes a message with room for this offered one's bytes, and the same place in the matcher.
  std::shared_ptr<Message> with_room() const;
  // The layout of the bytes that the message holds.
  Layout layout();

  MatchKey key;
  uint8_t form = 0;
  uint64_t nbytes = 0;
  std::string note;  // For form 0, its element types, as type_note.hpp describes.
  std::weak_ptr<Channel> origin;
  uint64_t order = 0;  // Its place in the matcher, which it keeps if it is put back.

  std::string bytes;                // The body of an eager message.
  std::shared_ptr<std::byte> room;  // The body of a message that was offered.
  std::atomic<uint64_t> charge{0};

  uint64_t offer = 0;  // The offer's id, or 0 if the message holds its bytes.
  std::string memory;  // For `PeerMemory` or a fabric to import. Empty unless it can be pulled.
  bool on_device = false;
  std::atomic<bool> gone{false};
};

// A send or a receive.
class MessageOp : public Operation {
 public:
  struct Params {
    MatchKey key;
    Layout layout;
    // If set, this timeout also limits the wait for a match.
    std::optional<Duration> timeout;
    // If set, the layout may be touched only once this has succeeded.
    std::shared_ptr<Operation> ready;
  };

  // Only a receive from the pooled matcher can do without a channel.
  MessageOp(std::shared_ptr<Channel> channel, Params params);

  const std::shared_ptr<Channel>& channel() const { return channel_; }
  const Params& params() const { return params_; }
  Instant since() const { return since_; }
  // The size of the message. Valid once the operation has succeeded.
  virtual uint64_t nbytes() const { return params_.layout.nbytes(); }
  // It may wait for a short copy to or from a device, so call it under no lock.
  virtual void start() = 0;
  // Lets the calling thread do its channel's work.
  ProgressGuard guard();
  // Starts the operation, and polls the channel once if that is needed.
  void start_under(ProgressGuard& guard);

  void progress(Instant deadline) override;
  // Polling has been tried, so `progress` need not.
  void stop_polling() { polled_ = true; }
  // The copy back end that moves its bytes, or null if the stream does.
  void note_backend(Transport backend) { backend_ = backend; }
  Transport backend() const { return backend_; }

  // False while the user's stream may still use the layout, and for good if that wait has failed.
  virtual bool ready() const;

 protected:
  void settle() override;

 private:
  const std::shared_ptr<Channel> channel_;
  const Params params_;
  const Instant since_ = now();
  std::atomic<bool> polled_{false};
  std::atomic<Transport> backend_{nullptr};
};

// A send that fails is delivered whole or not at all. If the peer has begun to receive it, it is
// delivered from a copy, since that receive could not take a shorter message in its place.
class Send final : public MessageOp, public std::enable_shared_from_this<Send> {
 public:
  Send(std::shared_ptr<Channel> channel, Params params, uint8_t form, std::string note);

  void start() override;
  // A small message on a device is ready only once its bytes are on the host.
  bool ready() const override { return MessageOp::ready() && !downloading_; }
  // Appends the bytes of a small message. Call it under a pin. Throws for an unmapped address.
  void append_to(std::string& out) const;
  uint8_t form() const { return form_; }
  const std::string& note() const { return note_; }
  // Call it under a pin. If the send fails later, the `own` words show that before it is done.
  void note_offer(uint64_t id, std::shared_ptr<SharedWords> own,
                  std::shared_ptr<SharedWords> peers);
  void note_streaming() { streaming_ = true; }
  // Use it under a pin. What it exports lasts as long as the send.
  ExportedMemory& exported() { return exported_; }
  // The first call has a worker export the memory to the fabric, and then resume the channel.
  bool has_keys_for(const std::shared_ptr<Fabric>& fabric, Workers& workers);
  // Empty if the stream must carry the bytes.
  const std::string& keys() const { return keys_; }

 private:
  void download();
  void on_unpinned() override;
  void settle() override;

  const uint8_t form_;
  std::string note_;
  uint64_t offer_ = 0;
  std::shared_ptr<SharedWords> own_words_, peer_words_;
  std::atomic<bool> streaming_{false};
  std::atomic<bool> downloading_{false};
  std::string downloaded_;
  ExportedMemory exported_;
  enum class Keys { kUnasked, kAsked, kMade };
  std::atomic<Keys> keys_state_{Keys::kUnasked};
  std::string keys_;
};

// A receive that fails leaves its message in the matcher.
class Receive final : public MessageOp, public std::enable_shared_from_this<Receive> {
 public:
  enum class Mode {
    kFill,
    kFillOrDrop,   // As UCX: types are ignored, and a message that is too long is consumed.
    kExactOrDrop,  // A message of another size or type is consumed, and changes nothing.
    kClaim,        // Takes the message out of the matcher, for a receive that knows its size.
  };

  Receive(std::shared_ptr<Channel> channel, std::shared_ptr<TagMatcher> matcher, Params params,
          Mode mode, std::shared_ptr<Message> claimed = nullptr);

  void start() override;
  uint64_t nbytes() const override { return message_->nbytes; }
  // The matched message. Valid once the receive has succeeded.
  const std::shared_ptr<Message>& message() const { return message_; }
  const std::shared_ptr<TagMatcher>& matcher() const { return matcher_; }
  // Undoes a success that its caller will never see. `filled` is the destination.
  void give_back(const Layout& filled);

  // Why this receive must leave `message` to another receive, or success if it can take it.
  Status objection(const Message& message) const;
  // False if the receive has ended.
  bool take(const std::shared_ptr<Message>& message);
  // Called when the sender has withdrawn the message that this receive took.
  void match_again();
  // How far into the destination the bytes of any message may have come.
  uint64_t touched() const { return touched_; }
  void note_touched(uint64_t nbytes) { touched_ = std::max(touched(), nbytes); }

 private:
  friend class TagMatcher;

  void match();
  Status confirm() const override { return params().layout.check_in_place(); }
  void settle() override;
  Status shortfall(const Message& message) const;
  // Moves the bytes of `message_`, under a pin.
  void land();
  void copy_in(Message& message);

  const std::shared_ptr<TagMatcher> matcher_;
  const Mode mode_;
  std::shared_ptr<Message> claimed_;
  const bool was_claimed_;
  std::shared_ptr<Message> message_;  // Changed only under a pin.
  uint64_t order_ = 0;                // The matcher's lock guards it.
  std::atomic<uint64_t> touched_{0};
  std::atomic<std::thread::id> starter_;  // The thread that is in `start`, if any.
};

Layout layout_of(void* bytes, uint64_t nbytes);
// Throws for an unmapped address.
std::shared_ptr<std::byte> copy_of_bytes(const Layout& from);

}  // namespace ferry
