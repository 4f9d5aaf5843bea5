#include "base/log.hpp"

#include <condition_variable>
#include <deque>

#include "base/status.hpp"
#include "base/threads.hpp"
#include "base/unique_fd.hpp"

namespace ferry {
namespace {

constexpr size_t kMaxRecordsPerSecond = 100;

struct LogQueue {
  void drain(LogSink sink) {
    std::unique_lock lock(mutex);
    while (!records.empty()) {
      auto [level, message] = std::move(records.front());
      records.pop_front();
      lock.unlock();
      sink(level, message);
      lock.lock();
    }
    draining = false;
    drained.notify_all();
  }

  std::mutex mutex;
  std::condition_variable drained;
  std::deque<std::pair<Level, std::string>> records;
  bool draining = false;
  Instant second_began;
  size_t in_this_second = 0;
};

std::atomic<LogSink> log_sink{nullptr};

}  // namespace

void log(Level level, std::string message) {
  LogQueue& queue = per_process<LogQueue>();
  std::lock_guard lock(queue.mutex);
  LogSink sink = log_sink;
  if (sink == nullptr) return;
  if (now() - queue.second_began > std::chrono::seconds(1)) {
    queue.second_began = now();
    queue.in_this_second = queue.records.size();
  }
  if (++queue.in_this_second > kMaxRecordsPerSecond) return;
  queue.records.emplace_back(level, std::move(message));
  if (queue.in_this_second == kMaxRecordsPerSecond)
    queue.records.emplace_back(Level::kWarning, "further log records of this second are dropped");
  if (queue.draining) return;
  queue.draining = attempt([&] {
                     start_thread("ferry-log", [&queue, sink] { queue.drain(sink); }).detach();
                   }).ok();
}

void set_log_sink(LogSink sink) {
  log_sink = sink;
  // The import sets the sink, and must not install the fork handlers that `per_process` needs.
  if (sink != nullptr) return;
  LogQueue& queue = per_process<LogQueue>();
  std::unique_lock lock(queue.mutex);
  queue.drained.wait_for(lock, std::chrono::seconds(1), [&] { return !queue.draining; });
}

}  // namespace ferry
