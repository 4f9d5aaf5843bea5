#include "memory/host_copy.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/unique_fd.hpp"
#include "memory/streaming_copy.hpp"

namespace ferry {
namespace {

constexpr uint64_t kBounceBytes = 64 * KiB;
constexpr size_t kMaxRuns = 256;

// Sanitizers wrap the C library's functions with checks that a raw address is allowed to fail.
ssize_t read_process(pid_t pid, const iovec* to, size_t to_count, const iovec* from,
                     size_t from_count) {
  return syscall(SYS_process_vm_readv, pid, to, to_count, from, from_count, 0);
}

size_t copy_through_pipe(std::byte* to, const std::byte* from, size_t nbytes) {
  auto [reader, writer] = Pipe();
  if (!reader) throw_errno("pipe2");
  size_t copied = 0;
  while (copied < nbytes) {
    ssize_t step = syscall(SYS_write, writer.get(), from + copied, nbytes - copied);
    if (step <= 0 || syscall(SYS_read, reader.get(), to + copied, step) != step) break;
    copied += step;
  }
  return copied;
}

void copy_raw(Cursor& to, Cursor& from, uint64_t nbytes) {
  while (nbytes > 0) {
    uint64_t copied = read_from_process(to, from, nbytes, getpid());
    if (copied == 0) {
      iovec in = Cursor(from).take_run(nbytes);
      iovec out = to.take_run(in.iov_len);
      copied = guarded_copy(out.iov_base, in.iov_base, out.iov_len);
      if (copied < out.iov_len) throw Error(unmapped_address());
      from.skip(copied);
    }
    nbytes -= copied;
  }
}

void copy_directly(Cursor& to, Cursor& from, uint64_t nbytes, Stores stores) {
  bool scatters = to.layout().has_short_runs();
  while (nbytes > 0) {
    iovec run = (scatters ? from : to).take_run(nbytes);
    auto* bytes = static_cast<std::byte*>(run.iov_base);
    scatters ? to.scatter(bytes, run.iov_len, stores) : from.gather(bytes, run.iov_len, stores);
    nbytes -= run.iov_len;
  }
  if (stores == Stores::kStreaming) finish_streaming();
}

void copy_unpacked(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source,
                   Stores stores) {
  if (source != kHere) {
    source->read(to, from, nbytes);
  } else if (to.layout().raw() || from.layout().raw()) {
    copy_raw(to, from, nbytes);
  } else {
    copy_directly(to, from, nbytes, stores);
  }
}

void copy_packed(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source) {
  auto memory = std::make_unique_for_overwrite<std::byte[]>(kBounceBytes);
  SpanCursor bounce(Span::contiguous(memory.get(), kBounceBytes));
  while (nbytes > 0) {
    uint64_t step = std::min(nbytes, kBounceBytes);
    Cursor in = bounce.cursor(), out = in;
    copy_unpacked(in, from, step, source, Stores::kCached);
    copy_unpacked(to, out, step, kHere, Stores::kCached);
    nbytes -= step;
  }
}

}  // namespace

Status unmapped_address() {
  return {Code::kOutOfRange,
          "an address is not mapped, is protected, or lies past the end of a file that has shrunk"};
}

uint64_t read_from_process(Cursor& to, Cursor& from, uint64_t nbytes, pid_t process) {
  std::array<iovec, kMaxRuns> to_runs, from_runs;
  size_t from_count = from.peek(from_runs, nbytes);
  size_t to_count = to.peek(to_runs, nbytes);
  ssize_t copied = read_process(process, to_runs.data(), to_count, from_runs.data(), from_count);
  if (copied > 0) {
    to.skip(copied);
    from.skip(copied);
    return copied;
  }
  if (copied == 0) errno = EFAULT;
  if (errno == ESRCH) throw Error(Code::kPeerLost, "the peer has exited");
  if (errno == ENOMEM) throw_errno("process_vm_readv");
  return 0;
}

void copy_on_host(Cursor& to, Cursor& from, uint64_t nbytes, const ForeignMemory* source,
                  Stores stores) {
  bool by_kernel = source != kHere || to.layout().raw() || from.layout().raw();
  bool short_to = to.layout().has_short_runs(),
       short_from = source == kHere && from.layout().has_short_runs();
  if (by_kernel ? short_to || short_from : short_to && short_from) {
    copy_packed(to, from, nbytes, source);
  } else {
    copy_unpacked(to, from, nbytes, source, stores);
  }
}

size_t guarded_copy(void* to, const void* from, size_t nbytes) {
  iovec out{to, nbytes}, in{const_cast<void*>(from), nbytes};
  ssize_t copied = read_process(getpid(), &out, 1, &in, 1);
  if (copied > 0 || nbytes == 0) return std::max<ssize_t>(copied, 0);
  // A pipe also reaches what process_vm_readv cannot, such as a device's mapped memory.
  return copy_through_pipe(static_cast<std::byte*>(to), static_cast<const std::byte*>(from),
                           nbytes);
}

}  // namespace ferry
