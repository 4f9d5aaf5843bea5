#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace ferry {

using Pause = std::suspend_always;

// A protocol written as straight-line code over non-blocking calls:
//   while (!wire.read(header)) co_await Pause{};
// Its owner steps it whenever it might get further.
class Coroutine {
 public:
  struct promise_type {
    std::exception_ptr failure;

    Coroutine get_return_object() { return Coroutine(Handle::from_promise(*this)); }
    Pause initial_suspend() noexcept { return {}; }
    Pause final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { failure = std::current_exception(); }
  };

  Coroutine() = default;
  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Coroutine& operator=(Coroutine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  // Runs to the next pause, and says whether the coroutine has ended. Throws what it throws.
  bool step() {
    if (!handle_.done()) handle_.resume();
    if (handle_.promise().failure) std::rethrow_exception(handle_.promise().failure);
    return handle_.done();
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit Coroutine(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace ferry
