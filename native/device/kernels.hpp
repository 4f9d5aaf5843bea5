#pragma once

// What one thread of each copy kernel does, and the tables that the kernels read. NVRTC compiles
// this for the GPU with a few lines in place of the standard headers, and the double of libcuda
// runs it on the host. After a change, run `make ptx`.

#include "memory/formats.hpp"

#ifdef __CUDACC__
#define FERRY_KERNEL_CODE __device__ inline
#else
#include <cstring>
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

// One entry of `ferry_cast`, whose units are elements. They need not be aligned.
struct Converted {
  Side to;
  Side from;
  U32 count;
  unsigned short to_type, from_type;  // They index `formats::CastFormats`.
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

template <class Format, class Memory>
FERRY_KERNEL_CODE float load_element(Memory& memory, U64 address) {
  using Stored = typename Format::Stored;
  if (address % sizeof(Stored) == 0)
    return static_cast<float>(Format::widen(memory.template load<Stored>(address)));
  U64 bits = 0;
  for (U32 i = 0; i < sizeof(Stored); ++i)
    bits |= U64{memory.template load<unsigned char>(address + i)} << 8 * i;
  Stored value;
  memcpy(&value, &bits, sizeof value);
  return static_cast<float>(Format::widen(value));
}

template <class Format, class Memory>
FERRY_KERNEL_CODE void store_element(Memory& memory, U64 address, float wide) {
  typename Format::Stored value = Format::narrow(wide);
  if (address % sizeof value == 0) return memory.store(address, value);
  U64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  for (U32 i = 0; i < sizeof value; ++i)
    memory.store(address + i, static_cast<unsigned char>(bits >> 8 * i));
}

template <class Memory, class... Format>
FERRY_KERNEL_CODE void convert(formats::List<Format...>, const Converted& cast, Memory& memory,
                               U32 unit) {
  U64 to = address_of(cast.to, unit), from = address_of(cast.from, unit);
  float wide = 0;
  U32 type = 0;
  ((type++ == cast.from_type ? void(wide = load_element<Format>(memory, from)) : void()), ...);
  type = 0;
  ((type++ == cast.to_type ? store_element<Format>(memory, to, wide) : void()), ...);
}

template <class Memory>
FERRY_KERNEL_CODE void work_on(const Converted& cast, Memory& memory, U32 thread, U32 threads) {
  for (U32 unit = thread; unit < cast.count; unit += threads)
    convert(formats::CastFormats{}, cast, memory, unit);
}

}  // namespace ferry::kernels
