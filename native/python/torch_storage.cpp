#include "python/torch_storage.hpp"

#include <cstring>
#include <unordered_map>

#include "memory/layout.hpp"

namespace ferry::python {
namespace {

template <class Impl>
Impl* impl_of(nb::handle object) {
  return reinterpret_cast<Impl*>(nb::cast<uintptr_t>(object.attr("_cdata")));
}

// How many holds each storage has that was resizable before them.
auto& locked_storages() {
  static auto* counts = new std::unordered_map<torch_abi::Storage*, unsigned>();
  return *counts;
}

void free_block(const torch_abi::Block& block) {
  if (block.context != nullptr) block.deleter(block.context);
}

// Marks the storages that `adopt_memory` has made.
void free_adopted(void* context) {
  free_block(*std::unique_ptr<torch_abi::Block>(static_cast<torch_abi::Block*>(context)));
}

// Gives the memory of `donor` to the new, empty `storage`, which stays resizable.
void adopt_memory(nb::handle storage, nb::handle donor) {
  auto *to = impl_of<torch_abi::Storage>(storage), *from = impl_of<torch_abi::Storage>(donor);
  std::swap(to->block, from->block);
  std::swap(to->nbytes, from->nbytes);
  to->block = {to->block.data, free_adopted, new torch_abi::Block(to->block)};
}

// Takes a new tensor from torch's own allocator. No pointer is followed before it has been checked
// against a value that torch gives, or the fields before it have.
bool check_torch_abi(nb::handle tensor) {
  nb::object storage = tensor.attr("untyped_storage")();
  auto* fields = impl_of<torch_abi::Storage>(storage);
  void* data = reinterpret_cast<void*>(nb::cast<uintptr_t>(storage.attr("data_ptr")()));
  if (fields->block.data != data || fields->block.context != data || !fields->resizable ||
      fields->nbytes != nb::cast<int64_t>(storage.attr("nbytes")())) {
    return false;
  }
  tensor.attr("numpy")();
  auto* impl = impl_of<torch_abi::Tensor>(tensor);
  if (fields->resizable || impl->storage != fields || impl->autograd_meta || impl->extra_meta ||
      !impl->version_counter) {
    return false;
  }
  tensor.attr("zero_")().attr("zero_")();
  return impl->version_counter->version == nb::cast<uint32_t>(tensor.attr("_version"));
}

}  // namespace

StorageHold::StorageHold(nb::handle storage, bool movable)
    : keeper_(nb::borrow(storage)), storage_(impl_of<torch_abi::Storage>(storage)) {
  if (storage_->block.deleter == on_delete) {
    block_ = static_cast<Block*>(storage_->block.context);
  } else {
    block_ = new Block{storage_, storage_->block, static_cast<uint64_t>(storage_->nbytes)};
    if (movable) storage_->block = {block_->original.data, on_delete, block_};
  }
  ++block_->holds;
  auto& locked = locked_storages();
  if (std::exchange(storage_->resizable, false) || locked.contains(storage_)) ++locked[storage_];
}

StorageHold::~StorageHold() {
  auto& locked = locked_storages();
  if (auto found = locked.find(storage_); found != locked.end() && --found->second == 0) {
    locked.erase(found);
    storage_->resizable = true;
  }
  if (--block_->holds > 0) return;
  std::unique_ptr<Block> block(block_);
  if (block->moved) {
    free_block(block->original);
  } else if (storage_->block.context == block_) {
    storage_->block = block->original;
  } else if (storage_->block.data != block->original.data) {
    // The block has been swapped into another storage, which will call `on_delete`.
    block.release();
  }
}

// torch calls this in place of the block's own deleter, after it has given the storage a new one.
void StorageHold::on_delete(void* context) {
  nb::gil_scoped_acquire gil;
  auto* block = static_cast<Block*>(context);
  if (block->holds == 0) return free_block(std::unique_ptr<Block>(block)->original);
  block->moved = true;
  for (const auto& weak : std::exchange(block->listeners, {})) {
    if (auto listener = weak.lock()) (*listener)();
  }
  // torch made its copy while writes that have been reported as done could still land.
  const torch_abi::Storage& storage = *block->storage;
  if (block->written && static_cast<uint64_t>(storage.nbytes) == block->nbytes && block->nbytes > 0)
    std::memcpy(storage.block.data, block->original.data, block->nbytes);
}

bool StorageHold::anonymous() const {
  const torch_abi::Block& block = block_->original;
  return block.context == block.data || block.deleter == free_adopted;
}

void StorageHold::on_move(const std::shared_ptr<std::function<void()>>& listener) {
  auto& listeners = block_->listeners;
  if (listeners.size() >= block_->prune_at) {
    std::erase_if(listeners, [](const auto& each) { return each.expired(); });
    block_->prune_at += listeners.size();
  }
  listeners.push_back(listener);
}

std::atomic<uint32_t>* version_counter_of(nb::handle tensor) {
  torch_abi::VersionCounter* counter = impl_of<torch_abi::Tensor>(tensor)->version_counter;
  return counter ? &counter->version : nullptr;
}

void bind_torch(nb::module_& module) {
  module.def("check_torch_abi", check_torch_abi);
  module.def("adopt_memory", adopt_memory);
  nb::class_<StorageHold>(module, "StorageHold")
      .def(nb::init<nb::handle, bool>())
      .def_prop_ro("address", &StorageHold::address)
      .def_prop_ro("nbytes", &StorageHold::nbytes)
      .def_prop_ro("anonymous", &StorageHold::anonymous)
      .def("begin_write",
           [](StorageHold& self, nb::handle tensor) {
             self.expect_writes();
             if (std::atomic<uint32_t>* version = version_counter_of(tensor)) ++*version;
           })
      .def("end_write", [](const StorageHold& self) {
        if (self.moved()) throw Error(storage_moved());
      });
}

}  // namespace ferry::python
