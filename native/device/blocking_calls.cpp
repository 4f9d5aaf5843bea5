#include "device/blocking_calls.hpp"

#include <deque>
#include <map>

#include "base/threads.hpp"
#include "base/unique_fd.hpp"

namespace ferry {
namespace {

constexpr Duration kIdleDeviceTime = std::chrono::milliseconds(100);

// A device has a queue and a thread only while it has calls.
class BlockingCalls {
 public:
  struct Call {
    std::function<void()> run;
    std::shared_ptr<Operation> ended = std::make_shared<Operation>();
  };

  // Returns whether the call is first in line.
  bool add(Device device, const Call& call) {
    std::lock_guard lock(mutex_);
    bool first = !queues_.contains(device);
    if (first) start_thread("ferry-device", [=, this] { work(device); }).detach();
    queues_[device].push_back(call);
    return first;
  }

 private:
  void work(Device device) {
    std::unique_lock lock(mutex_);
    for (bool more = queues_.contains(device); more;) {
      Call call = std::move(queues_[device].front());
      queues_[device].pop_front();
      lock.unlock();
      Status outcome = attempt(std::exchange(call.run, nullptr));
      lock.lock();
      // The queue goes first, so that a caller who sees this call end is next in line.
      more = !queues_[device].empty();
      if (!more) queues_.erase(device);
      lock.unlock();
      call.ended->finish(std::move(outcome));
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::map<Device, std::deque<Call>> queues_;
};

std::shared_ptr<Operation> queue_call(Device device, std::function<void()> run, Duration patience) {
  BlockingCalls::Call call{std::move(run)};
  bool first = false;
  Status queued = attempt([&] { first = per_process<BlockingCalls>().add(device, call); });
  if (!queued.ok()) call.ended->finish(std::move(queued));
  if (first && patience > Duration::zero()) call.ended->wait_until(now() + patience);
  return call.ended;
}

}  // namespace

std::shared_ptr<Operation> start_blocking_call(Device device, std::function<void()> call) {
  return queue_call(device, std::move(call), Duration::zero());
}

std::shared_ptr<Operation> try_blocking_call(Device device, std::function<void()> call) {
  return queue_call(device, std::move(call), kIdleDeviceTime);
}

}  // namespace ferry
