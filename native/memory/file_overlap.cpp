#include "memory/file_overlap.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cinttypes>
#include <climits>
#include <fstream>
#include <map>

#include "base/unique_fd.hpp"
#include "memory/host_copy.hpp"
#include "memory/overlap.hpp"

namespace ferry {
namespace {

// A line of /proc/self/maps.
struct MappedArea {
  uint64_t start = 0, end = 0, offset = 0;
  dev_t device = 0;
  uint64_t inode = 0;  // 0 for anonymous memory.
  bool shared = false;
  std::string path;
};

// These files stay open, because opening one takes ten times as long as a query.
struct ProcFiles {
  static UniqueFd opened(const char* path) {
    return UniqueFd::open([=] { return open(path, O_RDONLY | O_CLOEXEC); });
  }
  UniqueFd maps = opened("/proc/self/maps"), pages = opened("/proc/self/pagemap");
};

// Finds what is mapped at addresses, as it is during one check.
class AreaFinder {
 public:
  // Null unless a file is mapped at `address`.
  const MappedArea* file_at(uintptr_t address) {
    const MappedArea* area = known(address);
    if (area == nullptr && !listed_) {
      if (!query(address) && errno == ENOTTY && !is_anonymous(address)) list_all();
      area = known(address);
    }
    return area && area->inode != 0 ? area : nullptr;
  }

 private:
  const MappedArea* known(uintptr_t address) const {
    auto found = areas_.upper_bound(address);
    return found != areas_.end() && found->second.start <= address ? &found->second : nullptr;
  }

  // The kernel's procmap_query, from Linux 6.11.
  bool query(uintptr_t address) {
    char name[PATH_MAX] = "";
    struct {
      uint64_t size, flags, address, start, end, permissions, page_size, offset, inode;
      uint32_t major, minor, name_size, build_id_size;
      char *name, *build_id;
    } q{.size = sizeof q, .address = address, .name_size = sizeof name, .name = name};
    if (ioctl(files_.maps.get(), _IOWR('f', 17, decltype(q)), &q) != 0) return false;
    areas_[q.end] = {
        q.start, q.end, q.offset, makedev(q.major, q.minor), q.inode, (q.permissions & 8) != 0,
        name};
    return true;
  }

  // Spares ordinary memory the listing, which takes a hundred times as long.
  bool is_anonymous(uintptr_t address) const {
    char byte;
    guarded_copy(&byte, reinterpret_cast<void*>(address), 1);  // Makes the page present.
    uint64_t entry = 0;
    off_t place = address / getpagesize() * sizeof entry;
    if (pread(files_.pages.get(), &entry, sizeof entry, place) != sizeof entry) return false;
    bool present = entry >> 63, of_file = entry >> 61 & 1;
    return present && !of_file;
  }

  void list_all() {
    listed_ = true;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      MappedArea area;
      char sharing;
      unsigned major, minor;
      int path_at = 0;
      if (sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %*3c%c %" SCNx64 " %x:%x %" SCNu64 " %n",
                 &area.start, &area.end, &sharing, &area.offset, &major, &minor, &area.inode,
                 &path_at) < 7 ||
          area.inode == 0) {
        continue;
      }
      area.device = makedev(major, minor);
      area.shared = sharing == 's';
      area.path = line.substr(path_at);
      areas_[area.end] = area;
    }
  }

  const ProcFiles& files_ = per_process<ProcFiles>();
  std::map<uint64_t, MappedArea> areas_;  // By their ends.
  bool listed_ = false;
};

// Made-up addresses, above all real ones, at which each byte of a file has one place.
uintptr_t place_of_file(size_t number) { return (uintptr_t{1} << 62) + (number % 8192 << 48); }

// The layout, with each span that maps a file moved to `place(area)`. Empty if that is 0 for all.
template <class Place>
Layout placed_in_files(const Layout& layout, bool written, AreaFinder& finder, Place place) {
  std::map<size_t, uintptr_t> bases;
  for (size_t i = 0; i < layout.size(); ++i) {
    const MappedArea* area = layout[i].raw ? finder.file_at(layout[i].reach().first) : nullptr;
    // A store into a private mapping does not reach the file.
    if (uintptr_t file = area && (area->shared || !written) ? place(*area) : 0)
      bases[i] = file + area->offset + (reinterpret_cast<uintptr_t>(layout[i].base) - area->start);
  }
  Layout placed;
  for (size_t i = 0; i < layout.size() && !bases.empty(); ++i) {
    Span span = layout[i];
    if (bases.contains(i)) span.base = reinterpret_cast<std::byte*>(bases[i]);
    placed.append(std::move(span));
  }
  return placed;
}

bool is_mapping_of(const MappedArea& area, const struct stat& file) {
  if (area.inode != file.st_ino) return false;
  // On overlayfs and btrfs, stat names another device than the mapping does.
  struct stat named;
  return area.device == file.st_dev ||
         (stat(area.path.c_str(), &named) == 0 && named.st_dev == file.st_dev);
}

}  // namespace

bool overwrites_mapped_source(const Layout& to, const Layout& from,
                              std::span<const Plan::Block> blocks) {
  if (!to.raw() || !from.raw()) return false;
  AreaFinder finder;
  std::map<std::pair<dev_t, uint64_t>, size_t> numbers;
  auto place = [&](const MappedArea& area) {
    return place_of_file(
        numbers.try_emplace({area.device, area.inode}, numbers.size()).first->second);
  };
  Layout written = placed_in_files(to, true, finder, place);
  if (written.size() == 0) return false;
  Layout read = placed_in_files(from, false, finder, place);
  return read.size() > 0 && overwrites_source(written, read, blocks);
}

bool overwrites_own_mapping(const struct stat& file, bool writes_file, const Layout& memory,
                            std::span<const Plan::Block> blocks) {
  if (!memory.raw()) return false;
  AreaFinder finder;
  Layout mapped = placed_in_files(memory, !writes_file, finder, [&](const MappedArea& area) {
    return is_mapping_of(area, file) ? place_of_file(0) : 0;
  });
  if (mapped.size() == 0) return false;
  uint64_t size = 0;
  for (const Plan::Block& block : blocks)
    size = std::max(size, (writes_file ? block.to : block.from) + block.length);
  Layout whole;
  whole.append(Span::contiguous(reinterpret_cast<void*>(place_of_file(0)), size));
  return overwrites_source(writes_file ? whole : mapped, writes_file ? mapped : whole, blocks);
}

bool maps_named_file(uintptr_t low, uintptr_t high) {
  AreaFinder finder;
  return std::ranges::any_of(std::array{low, high - 1}, [&](uintptr_t address) {
    const MappedArea* area = finder.file_at(address);
    return area && !area->path.ends_with(" (deleted)");
  });
}

}  // namespace ferry
