#pragma once

#include <sys/types.h>

#include "memory/cursor.hpp"

namespace ferry {

// Host memory that is not in our address space, and so has to be read for us.
class ForeignMemory {
 public:
  // `to` is on the host. Throws kOutOfRange for an unmapped address, kPeerLost if the memory's
  // process is gone, and kPathRefused if this way of reading it has stopped working.
  virtual void read(Cursor& to, Cursor& from, uint64_t nbytes) const = 0;

 protected:
  ~ForeignMemory() = default;
};

// In place of a `ForeignMemory`: the source is in our own address space.
inline constexpr const ForeignMemory* kHere = nullptr;

Status unmapped_address();

// Copies bytes that are known to be on the host.
void copy_on_host(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source,
                  Stores stores);
// Copies as much as one process_vm_readv does. Returns 0 with errno set if the call is forbidden or
// faults.
uint64_t read_from_process(Cursor& to, Cursor& from, uint64_t nbytes, pid_t process);
// Copies inside this process through the kernel, and returns less at an unmapped address.
size_t guarded_copy(void* to, const void* from, size_t nbytes);

}  // namespace ferry
