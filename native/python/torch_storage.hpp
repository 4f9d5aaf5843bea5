#pragma once

#include <functional>
#include <vector>

#include "python/bridge.hpp"
#include "python/torch_abi.hpp"

namespace ferry::python {

// Keeps the memory of a torch storage valid. Use it under the GIL, except for the flag.
class StorageHold {
 public:
  // If `movable`, torch may resize the storage or move it to shared memory, and the old block lasts
  // as long as the hold. That takes a deleter of ours, and torch recognises device memory and
  // shared memory by their deleters. Those storages are locked against resizing instead.
  StorageHold(nb::handle storage, bool movable);
  StorageHold(const StorageHold&) = delete;
  ~StorageHold();

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(block_->original.data); }
  uint64_t nbytes() const { return block_->nbytes; }
  // Whether the memory is known to be no part of a file.
  bool anonymous() const;
  // The same of a storage that need not be held. False until torch's layout has been checked.
  static bool is_anonymous(nb::handle storage);
  // Set once the storage has left this memory.
  const std::atomic<bool>& moved() const { return block_->moved; }
  // True if the storage has new memory that may lack the last bytes written to the old.
  bool lost_writes() const { return block_->lost_writes || (source_ && source_->lost_writes()); }
  // What is written until a move to shared memory is then carried over to the new memory.
  void expect_writes();
  // Call these around code that stores into `tensor` by itself. The second throws after a move.
  void begin_write(nb::handle tensor);
  void end_write() const;
  // The deleter and the context that torch gave the block.
  nb::tuple origin() const;
  // This storage only borrows the memory that `source`, another hold, keeps, and moves with it.
  void follow(nb::handle source);
  // Called at a move, for as long as the caller keeps it.
  void on_move(const std::shared_ptr<std::function<void()>>& listener);

 private:
  // One for each storage that is held, until it moves.
  struct Block {
    torch_abi::Storage* storage;
    torch_abi::Block original;
    uint64_t nbytes;
    unsigned holds = 0;
    bool written = false;
    bool lost_writes = false;
    bool released = false;  // torch has released the block, so the last hold frees it.
    std::atomic<bool> moved{false};
    std::vector<std::weak_ptr<std::function<void()>>> listeners;
    size_t prune_at = 16;

    void announce_move();
  };

  static void on_delete(void* context);

  nb::object keeper_;
  torch_abi::Storage* const storage_;
  Block* block_;
  bool locks_ = false;
  nb::object source_keeper_;
  StorageHold* source_ = nullptr;
  std::shared_ptr<std::function<void()>> on_source_move_;
};

// Null for an inference tensor. It lasts as long as a tensor that nobody else can change.
std::atomic<uint32_t>* version_counter_of(nb::handle tensor);

}  // namespace ferry::python
