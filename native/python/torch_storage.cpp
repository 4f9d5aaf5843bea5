#include "python/torch_storage.hpp"

#include <cstring>
#include <unordered_map>

#include "python/buffer_ref.hpp"

namespace ferry::python {
namespace {

template <class Impl>
Impl* impl_of(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString("_cdata");
  return reinterpret_cast<Impl*>(nb::cast<uintptr_t>(object.attr(name)));
}

// How many holds each device storage has that was resizable before them.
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

bool abi_is_known = false;

// How to recognise the block that `torch.from_numpy` makes, and where in its context the array is.
struct {
  uintptr_t deleter = 0, invoker = 0;
  size_t invoker_at = 0, array_at = 0;
} numpy_import;

bool is_anonymous_block(const torch_abi::Block& block) {
  if (block.context == block.data || block.deleter == free_adopted) return true;
  auto* words = static_cast<uintptr_t*>(block.context);
  return words != nullptr && reinterpret_cast<uintptr_t>(block.deleter) == numpy_import.deleter &&
         words[numpy_import.invoker_at] == numpy_import.invoker &&
         !BufferRef::memory_owner(reinterpret_cast<PyObject*>(words[numpy_import.array_at]));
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
      !fields->on_host() || fields->nbytes != nb::cast<int64_t>(storage.attr("nbytes")())) {
    return false;
  }
  tensor.attr("numpy")();
  auto* impl = impl_of<torch_abi::Tensor>(tensor);
  if (fields->resizable || impl->storage != fields || impl->autograd_meta || impl->extra_meta ||
      !impl->version_counter) {
    return false;
  }
  tensor.attr("zero_")().attr("zero_")();
  abi_is_known = impl->version_counter->version == nb::cast<uint32_t>(tensor.attr("_version"));
  return abi_is_known;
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
  if (storage_->block.deleter == on_delete) return;
  // numpy() sets the same lock, and would lose it if we lifted ours, so shared host memory stays
  // locked. torch cannot give such a storage new memory anyway.
  bool was_resizable = std::exchange(storage_->resizable, false);
  locks_ = !storage_->on_host() && (was_resizable || locked_storages().contains(storage_));
  if (locks_) ++locked_storages()[storage_];
}

StorageHold::~StorageHold() {
  if (locks_ && --locked_storages()[storage_] == 0) {
    locked_storages().erase(storage_);
    storage_->resizable = true;
  }
  if (--block_->holds > 0) return;
  std::unique_ptr<Block> block(block_);
  if (block->released) {
    free_block(block->original);
  } else if (storage_->block.context == block_) {
    storage_->block = block->original;
  } else if (storage_->block.data != block->original.data) {
    // The block has been swapped into another storage, which will call `on_delete`.
    block.release();
  }
}

// torch calls this in place of the block's own deleter, after it has given the storage a new one.
// A resize may do so without the GIL.
void StorageHold::on_delete(void* context) {
  nb::gil_scoped_acquire gil;
  auto* block = static_cast<Block*>(context);
  if (block->holds == 0) return free_block(std::unique_ptr<Block>(block)->original);
  block->released = true;
  // torch made its copy while writes that have been reported as done could still land. A resize
  // calls us in the middle of assigning the new block, before the deleter and the size change, so
  // nothing tells how much that block holds. A move to shared memory calls us at its end.
  const torch_abi::Block& next = block->storage->block;
  bool same_size = next.deleter != on_delete && next.context != next.data &&
                   static_cast<uint64_t>(block->storage->nbytes) == block->nbytes;
  bool carries = block->written && block->nbytes > 0 && next.data != nullptr;
  block->lost_writes = carries && !same_size;
  block->announce_move();
  if (carries && same_size) std::memcpy(next.data, block->original.data, block->nbytes);
  // Work that has ended gives up the block now, which may delete it.
  BufferRef::collect();
}

void StorageHold::Block::announce_move() {
  moved = true;
  for (const auto& weak : std::exchange(listeners, {})) {
    if (auto listener = weak.lock()) (*listener)();
  }
}

void StorageHold::expect_writes() {
  block_->written = true;
  if (source_) source_->expect_writes();
}

nb::tuple StorageHold::origin() const {
  return nb::make_tuple(reinterpret_cast<uintptr_t>(block_->original.deleter),
                        reinterpret_cast<uintptr_t>(block_->original.context));
}

void StorageHold::follow(nb::handle source) {
  source_ = nb::cast<StorageHold*>(source);
  source_keeper_ = nb::borrow(source);
  on_source_move_ = std::make_shared<std::function<void()>>([this] { block_->announce_move(); });
  source_->on_move(on_source_move_);
}

bool StorageHold::anonymous() const { return is_anonymous_block(block_->original); }

bool StorageHold::is_anonymous(nb::handle storage) {
  if (!abi_is_known) return false;
  const torch_abi::Block& block = impl_of<torch_abi::Storage>(storage)->block;
  return is_anonymous_block(
      block.deleter == on_delete ? static_cast<Block*>(block.context)->original : block);
}

void StorageHold::begin_write(nb::handle tensor) {
  expect_writes();
  if (std::atomic<uint32_t>* version = version_counter_of(tensor)) ++*version;
}

void StorageHold::end_write() const {
  if (moved()) throw Error(storage_moved());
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
  module.def("check_torch_abi", check_torch_abi, "tensor"_a);
  module.def("adopt_memory", adopt_memory, "storage"_a, "donor"_a);
  module.def(
      "learn_numpy_import",
      [](uintptr_t deleter, uintptr_t invoker, size_t invoker_at, size_t array_at) {
        numpy_import = {deleter, invoker, invoker_at, array_at};
      },
      "deleter"_a, "invoker"_a, "invoker_at"_a, "array_at"_a);
  nb::class_<StorageHold>(module, "StorageHold")
      .def(nb::init<nb::handle, bool>(), "storage"_a, "movable"_a)
      .def_prop_ro("address", &StorageHold::address)
      .def_prop_ro("nbytes", &StorageHold::nbytes)
      .def_prop_ro("anonymous", &StorageHold::anonymous)
      .def_prop_ro("origin", &StorageHold::origin)
      .def("follow", &StorageHold::follow, "source"_a)
      .def("begin_write", &StorageHold::begin_write, "tensor"_a)
      .def("end_write", &StorageHold::end_write);
}

}  // namespace ferry::python
