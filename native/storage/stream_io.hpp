#pragma once

// File I/O as a step of a user's CUDA stream, for cuFile's stream operations.

#include "device/user_streams.hpp"
#include "storage/file.hpp"

namespace ferry {

// The stream does all of it in its own order: a host function moves bytes between the file and
// pinned memory, and a kernel between that and the device. Holding the stream for work of ours on
// another stream could deadlock, since streams share hardware queues.
struct StreamIo {
  // A number that is read from the user's `cell` when the stream gets there, unless `cell` is 0.
  struct Number {
    int64_t value;
    uintptr_t cell;
  };

  std::shared_ptr<File> file;
  Direction direction;
  UserStream stream;
  uintptr_t base;
  uint64_t room;  // The bytes from `base` on that the I/O may touch.
  Number size;    // It may turn out less than its `value`, and no more.
  Number file_offset;
  Number buffer_offset;
  uintptr_t result_cell;
  // The count of bytes, or the number for a failure, that goes into `result_cell`.
  int64_t (*result_for)(const Status& outcome, uint64_t nbytes);
};

// False if the device cannot do this, and then nothing is queued.
bool enqueue(const StreamIo& io);

}  // namespace ferry
