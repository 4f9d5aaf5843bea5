#include "storage/chunk.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "device/copy.hpp"

namespace ferry {
namespace {

static_assert(Bounces::kMaxBytes <= Staging::kBytes);

constexpr size_t kMaxRuns = 256;
// Saving the copy of fewer bytes is not worth another request to the disk.
constexpr uint64_t kWorthSplitting = 128 * KiB;

uintptr_t address_of(const iovec& run) { return reinterpret_cast<uintptr_t>(run.iov_base); }

// Failures of one way to make the call, which say nothing about the disk.
bool worth_retrying(int number, bool direct) {
  if (number == EINTR || number == EAGAIN || number == ECANCELED) return true;
  return direct && (number == EINVAL || number == EOPNOTSUPP || number == EFAULT);
}

[[noreturn]] void throw_failure(int number) {
  throw Error(number == EFAULT ? unmapped_address() : file_status(number));
}

}  // namespace

uint64_t Chunk::cut(const Params& params, Extent in_file, uint64_t local_offset, bool direct) {
  params_ = &params;
  offset_ = in_file.offset;
  local_ = {local_offset, in_file.length};
  direct_ = direct;
  lead_ = 0;
  gpu_.reset();
  if (!params.gpu_direct || !cut_for_gpu()) direct ? cut_direct() : cut_cached();
  return local_.length;
}

bool Chunk::cut_for_gpu() {
  if (!params_->inode->gpu_direct().usable() || offset_ % GpuDirect::kAlignment != 0) return false;
  Cursor cursor(*params_->local, {&local_, 1});
  Device device = cursor.stretch().span->device;
  iovec run = cursor.take_run(std::max(params_->max_bytes, params_->max_registered_bytes));
  if (device.kind != Device::kCuda || run.iov_len < GpuDirect::kAlignment) return false;
  auto registered = RegisteredMemory::range_holding(run.iov_base, GpuDirect::kAlignment);
  // libcufile bounces other memory a piece at a time, so more threads help there.
  uint64_t most =
      registered ? registered->base + registered->nbytes - static_cast<std::byte*>(run.iov_base)
                 : params_->max_bytes;
  run.iov_len = std::min(run.iov_len, most);
  run.iov_len -= run.iov_len % GpuDirect::kAlignment;
  if (run.iov_len == 0) return false;
  gpu_ = device;
  bounces_ = requested_ = false;
  local_.length = run.iov_len;
  request_ = {static_cast<std::byte*>(run.iov_base), run.iov_len, offset_, std::move(registered)};
  return true;
}

void Chunk::cut_cached() {
  local_.length = std::min(local_.length, params_->max_bytes);
  bounces_ = must_bounce();
  if (bounces_) return;
  local_.length = list_runs();
  if (writes() || local_.length < kHugePage) return;
  // Two threads that first touch one huge page together would both clear it.
  uint64_t end = 0, last_boundary = 0;
  for (const iovec& run : runs_) {
    end += run.iov_len;
    uint64_t excess = (address_of(run) + run.iov_len) % kHugePage;
    if (excess < run.iov_len) last_boundary = end - excess;
  }
  if (last_boundary > 0) keep_runs(local_.length = last_boundary);
}

void Chunk::cut_direct() {
  const Inode::Alignment& alignment = params_->inode->alignment();
  // A page is never written both ways, which the kernel would not keep coherent.
  uint64_t unit = std::max<uint64_t>(alignment.offset, writes() ? getpagesize() : 1);
  uint64_t lead = offset_ % unit;
  local_.length = std::min(local_.length, std::max(params_->max_bytes / unit * unit, unit) - lead);
  if (writes() && (lead > 0 || local_.length < unit)) {
    direct_ = false;
    local_.length = std::min(local_.length, unit - lead);
    return cut_cached();
  }
  if (writes()) local_.length -= local_.length % unit;

  bounces_ = true;
  if (lead > 0) {
    lead_ = lead;
    iovec first = Cursor(*params_->local, {&local_, 1}).take_run(local_.length);
    bool rest_is_aligned = (address_of(first) + unit - lead) % alignment.memory == 0;
    if (!must_bounce() && rest_is_aligned && first.iov_len >= kWorthSplitting + unit)
      local_.length = unit - lead;
  } else if (!must_bounce()) {
    uint64_t in_place = aligned_prefix(unit);
    bounces_ = in_place < std::min(local_.length, kWorthSplitting);
    if (!bounces_) keep_runs(local_.length = in_place);
  }
}

uint64_t Chunk::list_runs() {
  std::array<iovec, kMaxRuns> runs;
  uint64_t nbytes = local_.length;
  size_t count = Cursor(*params_->local, {&local_, 1}).peek(runs, nbytes);
  runs_.assign(runs.begin(), runs.begin() + count);
  return nbytes;
}

uint64_t Chunk::aligned_prefix(uint64_t unit) {
  list_runs();
  uint64_t nbytes = 0;
  for (const iovec& run : runs_) {
    if (address_of(run) % params_->inode->alignment().memory != 0) break;
    nbytes += run.iov_len / unit * unit;
    if (run.iov_len % unit != 0) break;
  }
  return nbytes;
}

void Chunk::keep_runs(uint64_t nbytes) {
  size_t count = 0;
  for (; nbytes > 0; ++count) {
    runs_[count].iov_len = std::min(runs_[count].iov_len, nbytes);
    nbytes -= runs_[count].iov_len;
  }
  runs_.resize(count);
}

void Chunk::drop_runs(uint64_t nbytes) {
  auto run = runs_.begin();
  for (; nbytes >= run->iov_len; ++run) nbytes -= run->iov_len;
  *run = {reinterpret_cast<void*>(address_of(*run) + nbytes), run->iov_len - nbytes};
  runs_.erase(runs_.begin(), run);
}

void Chunk::prepare() {
  if (!bounces_) return;
  uint64_t nbytes = lead_ + local_.length;
  if (direct_) nbytes = round_up(nbytes, params_->inode->alignment().offset);
  if (params_->local->on_device() && nbytes >= kWorthSplitting) {
    staging_ = std::make_unique<Staging>(params_->local->device());
  } else {
    bounce_ = params_->bounces->take(nbytes);
  }
  runs_.assign(1, {staging_ ? staging_->data() : bounce_.get(), nbytes});
  if (writes()) copy_bounce(local_.length);
}

void Chunk::copy_bounce(uint64_t nbytes) {
  Cursor local(*params_->local, {&local_, 1});
  if (staging_) {
    DeviceCopies copies(Kernels::kAllow);
    writes() ? start_download(copies, local, *staging_, lead_, nbytes)
             : start_upload(copies, local, *staging_, lead_, nbytes);
    return copies.finish();
  }
  SpanCursor bounced(Span::contiguous(bounce_.get() + lead_, nbytes));
  if (writes()) {
    copy(bounced.cursor(), local, nbytes);
  } else {
    copy(local, bounced.cursor(), nbytes, kHere, params_->stores);
  }
}

void Chunk::call_together(std::span<Chunk* const> chunks) {
  std::vector<GpuDirect::Request*> requests;
  for (Chunk* chunk : chunks) requests.push_back(&chunk->request_);
  const Chunk& first = *chunks.front();
  first.params_->inode->gpu_direct().move(first.writes(), *first.gpu_, requests);
  for (Chunk* chunk : chunks) chunk->requested_ = true;
}

int64_t Chunk::call() {
  if (gpu_) {
    if (!requested_) attempt([this] { call_together(std::array{this}); });
    return request_.moved ? request_.nbytes : 0;
  }
  ssize_t moved = (writes() ? pwritev : preadv)(fd(), runs_.data(), runs_.size(), start());
  return moved < 0 ? -errno : moved;
}

// The ordinary way finds the cause of a failure, or the end of the file.
uint64_t Chunk::redo_without_gpu() {
  Params ordinary = *params_;
  ordinary.gpu_direct = false;
  uint64_t moved = 0;
  for (bool whole = true; whole && moved < local_.length;) {
    Chunk part;
    part.cut(ordinary, {offset_ + moved, local_.length - moved}, local_.offset + moved, direct_);
    part.prepare();
    uint64_t step = part.conclude(part.call());
    whole = step == part.length();
    moved += step;
  }
  return moved;
}

uint64_t Chunk::conclude(int64_t result) {
  if (gpu_) return result > 0 ? result : redo_without_gpu();
  if (result < 0 && !worth_retrying(-result, direct_)) throw_failure(-result);
  uint64_t step = std::max<int64_t>(result, 0), moved = step;
  while (moved < lead_ + local_.length) {
    drop_runs(step);
    ssize_t count = (writes() ? pwritev : preadv)(params_->inode->cached(), runs_.data(),
                                                  runs_.size(), start() + moved);
    if (count < 0 && errno != EINTR) throw_failure(errno);
    if (count == 0 && writes()) throw_failure(ENOSPC);
    if (count == 0) break;
    step = std::max<ssize_t>(count, 0);
    moved += step;
  }
  uint64_t wanted = std::min(moved - std::min(moved, lead_), local_.length);
  if (bounces_ && !writes()) copy_bounce(wanted);
  return wanted;
}

}  // namespace ferry
