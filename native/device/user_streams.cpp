#include "device/user_streams.hpp"

#include "base/threads.hpp"
#include "base/unique_fd.hpp"
#include "device/driver.hpp"

namespace ferry {
namespace {

// Neither vendor can wake a thread for whichever of many events comes first, so one thread polls.
constexpr Duration kMinPause = std::chrono::microseconds(20);
constexpr Duration kMaxPause = std::chrono::milliseconds(5);
// A call with a timeout of 0 asks not to wait for a peer, and still gives a short kernel its time.
constexpr Duration kMinTimeout = std::chrono::milliseconds(100);

class QueuedWork final : public Operation {
 public:
  explicit QueuedWork(Duration timeout) : timeout_(std::max(timeout, kMinTimeout)) {}

  void add(const UserStream& user_stream) {
    marks_.reserve(marks_.size() + 1);
    marks_.push_back(
        {user_stream.device, OnDevice(user_stream.device)->record(user_stream.stream)});
  }

  // Returns true once the queued work has run.
  bool poll() {
    Pin pin(this);
    if (!pin) return true;
    Status status = attempt([this] {
      for (; !marks_.empty(); marks_.pop_back()) {
        OnDevice driver(marks_.back().device);
        if (!driver->has_happened(marks_.back().event)) return;
        driver->forget(marks_.back().event);
      }
    });
    if (status.ok() && !marks_.empty() && age() > timeout_)
      status = {Code::kTimeout, std::string("timed out: ") + kStreamIsBusy};
    if (marks_.empty() || !status.ok()) finish(std::move(status));
    return closed();
  }

  Duration age() const { return now() - since_; }

 private:
  struct Mark {
    Device device;
    Driver::Event event;
  };

  void settle() override {
    for (const Mark& mark : marks_) attempt([&] { OnDevice(mark.device)->forget(mark.event); });
  }

  const Duration timeout_;
  const Instant since_ = now();
  std::vector<Mark> marks_;
};

// The watcher's thread runs only while there is something to watch.
class Watcher {
 public:
  void watch(std::shared_ptr<QueuedWork> work) {
    std::lock_guard lock(mutex_);
    if (!running_) start_thread("ferry-streams", [this] { run(); }).detach();
    running_ = true;
    arrivals_.push_back(std::move(work));
    arrived_.notify_one();
  }

 private:
  void run() {
    std::vector<std::shared_ptr<QueuedWork>> watched;
    std::unique_lock lock(mutex_);
    while (!watched.empty() || !arrivals_.empty()) {
      for (auto& work : std::exchange(arrivals_, {})) watched.push_back(std::move(work));
      lock.unlock();
      std::erase_if(watched, [](const auto& work) { return work->poll(); });
      lock.lock();
      if (watched.empty()) continue;
      // The pause grows with the wait, so the added delay stays a small part of it.
      Duration pause = std::clamp(watched.back()->age() / 16, kMinPause, kMaxPause);
      arrived_.wait_for(lock, pause, [this] { return !arrivals_.empty(); });
    }
    running_ = false;
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<std::shared_ptr<QueuedWork>> arrivals_;
  bool running_ = false;
};

}  // namespace

std::shared_ptr<Operation> after_queued_work(const std::set<UserStream>& user_streams,
                                             Duration timeout) {
  auto work = std::make_shared<QueuedWork>(timeout);
  Status status = attempt([&] {
    for (const UserStream& user_stream : user_streams) work->add(user_stream);
    // Even an idle stream takes a few microseconds to reach an event.
    while (!work->poll() && work->age() < kSpin) relax();
    if (!work->done()) per_process<Watcher>().watch(work);
  });
  if (!status.ok()) work->finish(std::move(status));
  if (!work->done()) return work;
  if (!work->outcome().ok()) throw Error(work->outcome());
  return nullptr;
}

}  // namespace ferry
