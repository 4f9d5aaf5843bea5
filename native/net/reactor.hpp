#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/clock.hpp"
#include "base/waker.hpp"

namespace ferry {

enum class PollResult { kIdle, kWorked, kEnded };

class Pollable : public std::enable_shared_from_this<Pollable> {
 public:
  virtual ~Pollable() = default;

  // Does what it can without blocking or throwing. `signalled`: its descriptor has fired.
  virtual PollResult poll(bool signalled) = 0;
  // Arranges to be signalled when there is more to do. False if there is already.
  virtual bool rest() = 0;
  // How long after its last work it is worth polling.
  virtual Duration linger() const { return {}; }

 private:
  friend class Reactor;

  // Only the reactor's thread uses these members.
  bool hot_ = false;
  bool signalled_ = false;
  Instant hot_until_;
};

// A thread that serves many descriptors. It polls those that were busy a moment ago, and sleeps
// when none was. Any thread may call any method.
class Reactor {
 public:
  Reactor();
  ~Reactor() { stop(); }

  void add(int fd, uint32_t events, std::shared_ptr<Pollable> pollable);
  void listen_for(int fd, uint32_t events);
  // Call it before the descriptor is closed.
  void remove(int fd);
  // Has the reactor poll `pollable` soon.
  void post(std::shared_ptr<Pollable> pollable) { posted_.post(std::move(pollable)); }
  void stop();

 private:
  void run();
  void collect_events();
  void heat(std::shared_ptr<Pollable> pollable, bool signalled);

  UniqueFd epoll_;
  Waker<std::shared_ptr<Pollable>> posted_;
  std::mutex mutex_;
  std::unordered_map<int, std::shared_ptr<Pollable>> by_fd_;
  std::vector<std::shared_ptr<Pollable>> hot_;
  std::atomic<bool> stopped_{false};
  std::thread thread_;
};

}  // namespace ferry
