#pragma once

#include <functional>

#include "transport/reactor.hpp"
#include "transport/stream.hpp"

namespace ferry {

inline constexpr Duration kHandshakeTime = std::chrono::seconds(10);
// Past this, the oldest unfinished handshake makes room, so silent strangers cannot lock peers out.
inline constexpr size_t kMaxHandshakes = 2048;

// A listening socket, which turns each connection into a stream.
class Acceptor final : public Pollable {
 public:
  using Adopt = std::function<void(std::unique_ptr<Stream>)>;

  Acceptor(Descriptor socket, bool local, Reactor& reactor, Adopt adopt)
      : socket_(std::move(socket)), local_(local), reactor_(reactor), adopt_(std::move(adopt)) {}

  void open();
  // Tries again after the process ran out of descriptors.
  void resume();
  // Once this returns, nothing more is adopted.
  void close();

  Pulse poll(bool signalled) override;
  bool rest() override { return true; }

 private:
  void adopt(Descriptor accepted);

  std::mutex mutex_;
  Descriptor socket_;
  // Given up for a moment when descriptors have run out, to accept a peer and tell it so.
  Descriptor spare_;
  const bool local_;
  Reactor& reactor_;
  Adopt adopt_;
  bool paused_ = false;
};

}  // namespace ferry
