#pragma once

#include <functional>
#include <vector>

#include "python/bridge.hpp"
#include "python/torch_abi.hpp"

namespace ferry::python {

// Keeps the memory of a torch storage where it is. While one lives, the storage cannot be resized,
// and its block outlives share_memory_(). Use it under the GIL, except for the flag.
class StorageHold {
 public:
  // `movable`: torch may move the storage to shared memory.
  StorageHold(nb::handle storage, bool movable);
  StorageHold(const StorageHold&) = delete;
  ~StorageHold();

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(block_->original.data); }
  uint64_t nbytes() const { return block_->nbytes; }
  // Whether the memory is known to be no part of a file.
  bool anonymous() const;
  // Set once the storage has left this memory.
  const std::atomic<bool>& moved() const { return block_->moved; }
  // What is written until a move is then carried over to the new memory.
  void expect_writes() { block_->written = true; }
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
    std::atomic<bool> moved{false};
    std::vector<std::weak_ptr<std::function<void()>>> listeners;
    size_t prune_at = 16;
  };

  static void on_delete(void* context);

  nb::object keeper_;
  torch_abi::Storage* const storage_;
  Block* block_;
};

// Null for an inference tensor. It lasts as long as a tensor that nobody else can change.
std::atomic<uint32_t>* version_counter_of(nb::handle tensor);

}  // namespace ferry::python
