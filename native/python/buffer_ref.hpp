#pragma once

#include <forward_list>
#include <optional>
#include <vector>

#include "device/user_streams.hpp"
#include "memory/layout.hpp"
#include "python/message_buffers.hpp"
#include "python/torch_storage.hpp"

namespace ferry::python {

// Keeps the memory of Python objects alive and in place. Make and destroy it under the GIL.
class BufferRef {
 public:
  struct Params {
    bool writable = false;
    // Device memory may be touched only after the work queued on its stream. Without this,
    // `borrow` waits for that. With it, the wait is left here, and is null if there is none.
    std::shared_ptr<Operation>* ready = nullptr;
    Duration timeout = kForever;  // Of that wait.
  };

  // `view_of` turns what the buffer protocol cannot describe into a `View`. `type_name` names a
  // NumPy dtype or a view's, and gives None for plain bytes.
  static void set_viewer(nb::object view_of, nb::object type_name);
  // The object that the memory of an array or a memoryview belongs to. Null if that memory is known
  // to stay for as long as the array does.
  static nb::handle memory_owner(nb::handle buffer);

  BufferRef() = default;
  BufferRef(const BufferRef&) = delete;
  BufferRef& operator=(const BufferRef&) = delete;
  ~BufferRef();

  // Takes one array, a list or tuple of them, or a `HeldBoxes`.
  Layout borrow(nb::handle buffers, Params params);
  // Takes a contiguous array of `T`.
  template <class T>
  std::span<const T> borrow_items(nb::handle array) {
    Py_buffer* view = export_buffer(array, PyBUF_C_CONTIGUOUS);
    if (view == nullptr) throw nb::python_error();
    return {static_cast<const T*>(view->buf), view->len / sizeof(T)};
  }
  void keep_alive(nb::handle object) { keepers_.push_back(nb::borrow(object)); }
  // Calls `listener` if torch moves one of the tensors. Throws if it already has.
  void on_move(std::function<void()> listener);
  // Notes that a send or a receive uses `layout`. Throws if one of the other kind overlaps it.
  void use_for_message(const Layout& layout, bool receives);

  // What a background operation's handle needs of its `BufferRef` until the user has seen the
  // operation end.
  struct Destination {
    // Set as the `BufferRef` is released, if a resize may have left some written bytes behind.
    bool lost_writes = false;
    // A send from here is refused even if the message came early, so that timing does not decide
    // whether it carries the old values or the new.
    std::optional<MessageBuffer> received;
  };
  // Null if no written buffer needs a `Destination`.
  std::shared_ptr<Destination> share_destination();

  // Releases the `BufferRef` at the first `collect` after the gate is done. Resetting the result
  // releases it sooner.
  using Shared = std::shared_ptr<std::unique_ptr<BufferRef>>;
  static Shared end_after(Gate& gate, std::unique_ptr<BufferRef> buffer_ref);
  static void collect();

 private:
  friend class HeldArrays;

  // A NumPy array as it is, and anything else as a `View`.
  static nb::object array_or_view(nb::handle object);
  Layout borrow_boxes(nb::handle boxes, Params params);
  Span borrow_one(nb::handle object, Params params);
  Span borrow_described(nb::handle object, Params params);
  Py_buffer* export_buffer(nb::handle object, int flags);

  Py_buffer first_view_{};
  std::forward_list<Py_buffer> further_views_;
  std::vector<nb::object> keepers_;
  std::vector<StorageHold*> holds_;  // Each is among the keepers.
  std::shared_ptr<std::function<void()>> on_move_;
  std::optional<MessageBuffer> first_sent_, first_received_;
  std::forward_list<MessageBuffer> further_messages_;
  bool writes_tensors_ = false;
  std::shared_ptr<Destination> destination_;
  std::set<UserStream> user_streams_;  // The streams of the buffers being borrowed.
};

}  // namespace ferry::python
