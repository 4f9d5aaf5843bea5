#include "memory/overlap.hpp"

namespace ferry {
namespace {

// The first address of each range, and the one past its last.
using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;

void add_range(Ranges& ranges, iovec run) {
  auto start = reinterpret_cast<uintptr_t>(run.iov_base);
  ranges.emplace_back(start, start + run.iov_len);
}

bool intersect(Ranges some, Ranges others) {
  std::ranges::sort(some);
  std::ranges::sort(others);
  for (auto one = some.begin(), other = others.begin();
       one != some.end() && other != others.end();) {
    if (one->second <= other->first) {
      ++one;
    } else if (other->second <= one->first) {
      ++other;
    } else {
      return true;
    }
  }
  return false;
}

Ranges reaches_of(const Layout& layout) {
  Ranges reaches;
  for (size_t i = 0; i < layout.size(); ++i) reaches.push_back(layout[i].reach());
  return reaches;
}

Ranges runs_of(const Layout& layout) {
  Ranges runs;
  Extent whole{0, layout.nbytes()};
  Cursor cursor(layout, {&whole, 1});
  for (uint64_t left = whole.length; left > 0; left -= runs.back().second - runs.back().first)
    add_range(runs, cursor.take_run(left));
  return runs;
}

}  // namespace

bool overlap(const Layout& one, const Layout& other) {
  return intersect(reaches_of(one), reaches_of(other)) && intersect(runs_of(one), runs_of(other));
}

bool overwrites_source(const Layout& to, const Layout& from, std::span<const Plan::Block> blocks) {
  if (!intersect(reaches_of(to), reaches_of(from))) return false;
  Ranges written, read;
  for (const Plan::Block& block : blocks) {
    Extent to_range{block.to, block.length}, from_range{block.from, block.length};
    Cursor out(to, {&to_range, 1}), in(from, {&from_range, 1});
    for (uint64_t left = block.length; left > 0;) {
      iovec target = out.take_run(Cursor(in).take_run(left).iov_len);
      iovec source = in.take_run(target.iov_len);
      if (target.iov_base != source.iov_base) add_range(written, target);
      add_range(read, source);
      left -= target.iov_len;
    }
  }
  return intersect(std::move(written), std::move(read));
}

}  // namespace ferry
