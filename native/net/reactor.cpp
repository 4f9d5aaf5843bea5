#include "net/reactor.hpp"

#include <sys/epoll.h>

#include "base/threads.hpp"

namespace ferry {
namespace {

bool control(const UniqueFd& epoll, int operation, int fd, uint32_t events) {
  epoll_event event{};
  event.events = events;
  event.data.fd = fd;
  return epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

}  // namespace

Reactor::Reactor() : epoll_(UniqueFd::open([] { return epoll_create1(EPOLL_CLOEXEC); })) {
  if (!epoll_ || !control(epoll_, EPOLL_CTL_ADD, posted_.fd(), EPOLLIN)) throw_errno("epoll");
  thread_ = start_thread("ferry-io", [this] { run(); });
}

void Reactor::add(int fd, uint32_t events, std::shared_ptr<Pollable> pollable) {
  std::lock_guard lock(mutex_);
  if (stopped_) throw Error(Code::kClosed, "the engine is closed");
  if (!control(epoll_, EPOLL_CTL_ADD, fd, events)) throw_errno("epoll_ctl");
  by_fd_[fd] = std::move(pollable);
}

void Reactor::listen_for(int fd, uint32_t events) { control(epoll_, EPOLL_CTL_MOD, fd, events); }

void Reactor::remove(int fd) {
  decltype(by_fd_)::node_type removed;
  std::lock_guard lock(mutex_);
  removed = by_fd_.extract(fd);
  if (removed) control(epoll_, EPOLL_CTL_DEL, fd, 0);
}

void Reactor::stop() {
  if (stopped_.exchange(true)) return;
  post(nullptr);
  thread_.join();
  posted_.close();
  hot_.clear();
  decltype(by_fd_) removed;
  std::lock_guard lock(mutex_);
  removed.swap(by_fd_);
  epoll_.reset();
}

void Reactor::heat(std::shared_ptr<Pollable> pollable, bool signalled) {
  if (!pollable) return;
  pollable->signalled_ |= signalled;
  if (!std::exchange(pollable->hot_, true)) hot_.push_back(std::move(pollable));
}

void Reactor::collect_events() {
  epoll_event events[64];
  int count = epoll_wait(epoll_.get(), events, std::size(events), hot_.empty() ? -1 : 0);
  for (int i = 0; i < count; ++i) {
    int fd = events[i].data.fd;
    if (fd == posted_.fd()) {
      for (auto& pollable : posted_.take()) heat(std::move(pollable), false);
      continue;
    }
    // A descriptor number that was reused meanwhile costs its new holder one needless poll.
    std::lock_guard lock(mutex_);
    if (auto found = by_fd_.find(fd); found != by_fd_.end()) heat(found->second, true);
  }
}

void Reactor::run() {
  while (!stopped_) {
    collect_events();
    bool worked = false;
    std::erase_if(hot_, [&](const std::shared_ptr<Pollable>& pollable) {
      PollResult pulse = pollable->poll(std::exchange(pollable->signalled_, false));
      if (pulse == PollResult::kWorked) {
        worked = true;
        pollable->hot_until_ = now() + pollable->linger();
      } else if (pulse == PollResult::kEnded ||
                 (now() >= pollable->hot_until_ && pollable->rest())) {
        pollable->hot_ = false;
      }
      return !pollable->hot_;
    });
    if (!worked && !hot_.empty()) relax();
  }
}

}  // namespace ferry
