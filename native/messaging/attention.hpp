#pragma once

#include <span>

#include "messaging/channel.hpp"

namespace ferry {

// While one lives, a user's thread does a channel's work in place of its reactor, which spares
// two wake-ups for each message.
class Attention {
 public:
  explicit Attention(Channel& channel, Post* post = nullptr);
  explicit Attention(Post& post) : Attention(*post.channel(), &post) {}
  Attention(const Attention& other) : Attention(other.channel_, other.post_) {}
  Attention& operator=(const Attention&) = delete;
  ~Attention();

  // Starts the post, and takes one turn if that may get it further.
  void start();
  // Takes one turn, and says whether any bytes moved.
  bool turn();
  // Polls until all their posts are done, for as long as that beats sleeping.
  static void poll(std::span<Attention> all, Instant deadline);

  // For an event loop, which has other things to do and may itself be the peer.
  bool worth_a_brief_poll();
  void poll_briefly();

 private:
  Channel& channel_;
  Post* const post_;
};

}  // namespace ferry
