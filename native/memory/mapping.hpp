#pragma once

#include <cstddef>
#include <utility>

#include "base/unique_fd.hpp"
#include "memory/layout.hpp"

namespace ferry {

inline constexpr uint64_t kHugePage = 2 * MiB;

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

// An owned range of address space. Large ones start on a huge page.
class Mapping {
 public:
  enum Access { kReadOnly, kReadWrite };

  static Mapping anonymous(uint64_t nbytes);
  // Forked children do not inherit it. Throws unless the file is a memfd of at least this size
  // that cannot shrink, since touching a page past a file's end kills the process.
  static Mapping of(const UniqueFd& memfd, uint64_t nbytes, Access access);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), nbytes_(other.nbytes_) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(nbytes_, other.nbytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  uint64_t nbytes() const { return nbytes_; }

 private:
  std::byte* data_ = nullptr;
  uint64_t nbytes_ = 0;
};

// A file in memory, of a fixed size, that has no name and so cannot outlive its users.
UniqueFd make_memfd(const char* name, uint64_t nbytes);
// Whoever maps the file from now on can only read it.
void seal_writes(const UniqueFd& memfd);
// Whether the range may lie in a mapped file, whose pages vanish if the file shrinks. Linux cannot
// be asked cheaply before 6.11, and the answer is then yes.
bool may_be_mapped_file(uintptr_t low, uintptr_t high);
// False if a store in the range would fault now. True where Linux, before 5.14, cannot tell.
bool can_be_written(uintptr_t low, uintptr_t high);
// Throws kNoMemory for more than the machine has, where the kernel would kill us on first touch.
void require_fits_in_memory(uint64_t nbytes);

}  // namespace ferry
