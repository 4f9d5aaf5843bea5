#pragma once

// What one thread of each copy kernel does, and the tables that the kernels read. NVRTC compiles
// this for the GPU with no standard headers, and the double of libcuda runs it on the host.
// After a change, run `make ptx`.

#ifdef __CUDACC__
#define FERRY_KERNEL_CODE __device__ inline
#else
#define FERRY_KERNEL_CODE inline
#endif

namespace ferry::kernels {

using U32 = unsigned;
using U64 = unsigned long long;

// A unit is what a thread moves at a time. Its size is a power of two, and divides its addresses.
constexpr U32 kMaxUnitBytes = 16;
// Keeps every index below 2^31, where `Dimension` divides correctly.
constexpr U64 kMaxUnits = U64{1} << 30;
constexpr U32 kMaxInnerDimensions = 4;

struct alignas(16) Bytes16 {
  U64 low, high;
};

// One entry of `ferry_copy_runs`, which gives each a thread block.
struct Run {
  U64 to;
  U64 from;
  U64 nbytes;
};

// A GPU has no instruction that divides, so the host turns `count` into a product and a shift.
struct Dimension {
  U32 count;
  U32 multiplier;
  U32 shift;
  long long stride;
};

// Where the units of a strided array lie.
struct Side {
  U64 base;
  long long outer_stride;
  U32 first;  // The index of the first unit to copy.
  U32 rank;
  Dimension inner[kMaxInnerDimensions];  // Innermost first.
};

// One entry of `ferry_copy_strided`, which gives each a row of thread blocks.
struct Strided {
  Side to;
  Side from;
  U32 count;
  U32 unit_bytes;
};

FERRY_KERNEL_CODE U32 unit_dividing(U64 bits) {
  U32 low = static_cast<U32>(bits) | kMaxUnitBytes;
  return low & (0 - low);
}

FERRY_KERNEL_CODE U64 address_of(const Side& side, U32 unit) {
  U32 index = side.first + unit;
  U64 address = side.base;
#ifdef __CUDACC__
#pragma unroll 1
#endif
  for (U32 i = 0; i < side.rank; ++i) {
    const Dimension& dimension = side.inner[i];
    U32 high = static_cast<U32>(U64{index} * dimension.multiplier >> 32);
    U32 quotient = (high + index) >> dimension.shift;
    address += (index - quotient * dimension.count) * dimension.stride;
    index = quotient;
  }
  return address + index * side.outer_stride;
}

// `Memory` has `load<T>(address)` and `store(address, value)`.
template <class Memory>
FERRY_KERNEL_CODE void copy_unit(Memory& memory, U64 to, U64 from, U32 unit_bytes) {
  if (unit_bytes == 16) return memory.store(to, memory.template load<Bytes16>(from));
  if (unit_bytes == 8) return memory.store(to, memory.template load<U64>(from));
  if (unit_bytes == 4) return memory.store(to, memory.template load<U32>(from));
  if (unit_bytes == 2) return memory.store(to, memory.template load<unsigned short>(from));
  memory.store(to, memory.template load<unsigned char>(from));
}

template <class Memory>
FERRY_KERNEL_CODE void work_on(const Run& run, Memory& memory, U32 thread, U32 threads) {
  U32 unit_bytes = unit_dividing(run.to | run.from | run.nbytes);
  for (U64 at = thread * unit_bytes; at < run.nbytes; at += threads * unit_bytes)
    copy_unit(memory, run.to + at, run.from + at, unit_bytes);
}

template <class Memory>
FERRY_KERNEL_CODE void work_on(const Strided& copy, Memory& memory, U32 thread, U32 threads) {
  for (U32 unit = thread; unit < copy.count; unit += threads)
    copy_unit(memory, address_of(copy.to, unit), address_of(copy.from, unit), copy.unit_bytes);
}

}  // namespace ferry::kernels
