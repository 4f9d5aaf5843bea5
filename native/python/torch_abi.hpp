#pragma once

// The first members of three classes of torch 2. Its Python API can neither unlock a storage nor
// keep a block that share_memory_() frees, and linking libtorch would tie the wheel to one release.
// `check_torch_abi` compares them with the torch in this process before they are used.

#include <atomic>
#include <cstdint>

namespace ferry::python::torch_abi {

struct RefCounted {
  void* vtable;
  uint64_t counts;
};

// c10::DataPtr, without its device.
struct Block {
  void* data;
  void (*deleter)(void*);
  void* context;
};

// c10::StorageImpl
struct Storage {
  RefCounted base;
  Block block;
  int8_t device_type, device_index;
  int64_t nbytes;
  bool symbolic;
  bool resizable;

  bool on_host() const { return device_type == 0; }
};

// c10::VariableVersion::VersionCounter
struct VersionCounter {
  RefCounted base;
  std::atomic<uint32_t> version;
};

// c10::TensorImpl
struct Tensor {
  RefCounted base;
  Storage* storage;
  void* autograd_meta;
  void* extra_meta;
  VersionCounter* version_counter;  // Null in an inference tensor.
};

}  // namespace ferry::python::torch_abi
