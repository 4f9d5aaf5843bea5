#pragma once

#include <sys/types.h>

#include "base/status.hpp"
#include "memory/cursor.hpp"

namespace ferry {

// In place of a pid: the source is in our own address space.
inline constexpr pid_t kHere = 0;

Status unmapped_address();

// Copies from the memory of process `source`, whose device spans have been imported. Throws
// kOutOfRange for an unmapped raw address, kPeerLost if the process is gone, and kPathRefused if
// the kernel does not let us read it.
void copy(Cursor& to, Cursor& from, uint64_t nbytes, pid_t source, Stores stores);
// The same, for bytes that are known to be on the host.
void copy_on_host(Cursor& to, Cursor& from, uint64_t nbytes, pid_t source, Stores stores);

// Like `Cursor::gather`, for raw layouts too. Throws what `copy` does.
void gather_checked(std::byte* to, Cursor& from, uint64_t nbytes);
// Like `Cursor::scatter`, for raw layouts too. False where `copy` would throw.
bool scatter_checked(Cursor& to, const std::byte* from, uint64_t nbytes);

// Overwrites the next bytes with zeros.
void erase(Cursor& to, uint64_t nbytes);

// Copies inside this process through the kernel, and returns less at an unmapped address.
size_t guarded_copy(void* to, const void* from, size_t nbytes);

}  // namespace ferry
