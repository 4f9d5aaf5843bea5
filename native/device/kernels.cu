// The entry points of the copy kernels. `make ptx` compiles this file into kernels.ptx.

#include "device/kernels.hpp"

using namespace ferry::kernels;

struct GlobalMemory {
  template <class T>
  __device__ T load(U64 address) {
    return *reinterpret_cast<const T*>(address);
  }

  template <class T>
  __device__ void store(U64 address, T value) {
    *reinterpret_cast<T*>(address) = value;
  }
};

// The table is in pinned host memory, so a thread block fetches its entry only once.
template <class Entry>
__device__ void work_on_row(const Entry* table) {
  __shared__ Entry entry;
  if (threadIdx.x < sizeof(Entry) / sizeof(U64)) {
    reinterpret_cast<U64*>(&entry)[threadIdx.x] =
        reinterpret_cast<const U64*>(table + blockIdx.y)[threadIdx.x];
  }
  __syncthreads();
  GlobalMemory memory;
  work_on(entry, memory, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

extern "C" __global__ void ferry_copy_runs(const Run* table) { work_on_row(table); }

extern "C" __global__ void ferry_copy_strided(const Strided* table) { work_on_row(table); }

extern "C" __global__ void ferry_cast(const Converted* table) { work_on_row(table); }
