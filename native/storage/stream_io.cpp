#include "storage/stream_io.hpp"

#include <map>

#include "device/copies.hpp"
#include "memory/host_copy.hpp"

namespace ferry {
namespace {

// Pinned memory for one step. The steps of a stream run one after another, and so share one.
struct StepBuffer {
  static constexpr uint64_t kBytes = 16 * MiB;
  static constexpr uint64_t kRunBytes = DeviceCopies::kMaxKernelRunBytes;

  alignas(4 * KiB) std::byte data[kBytes];
  kernels::Run runs[kBytes / kRunBytes];
};

class StepBuffers {
 public:
  // Null past the bound on pinned memory. Two threads' steps may interleave on one stream, so each
  // thread has a buffer of its own.
  std::shared_ptr<StepBuffer> of(Device device, uint64_t stream_id) {
    std::shared_ptr<StepBuffer> buffer;
    std::unique_lock lock(mutex_);
    std::erase_if(in_use_, [](const auto& entry) { return entry.second.expired(); });
    Key key{device, stream_id, std::this_thread::get_id()};
    if ((buffer = in_use_[key].lock())) return buffer;
    StepBuffer* memory = nullptr;
    if (!idle_.empty()) {
      memory = idle_.back();
      idle_.pop_back();
    } else if (made_ < kMaxBuffers) {
      idle_.reserve(++made_);
      lock.unlock();
      attempt([&] {
        memory = reinterpret_cast<StepBuffer*>(OnDevice(device)->allocate_pinned(sizeof *memory));
      });
      lock.lock();
    }
    if (memory == nullptr) return nullptr;
    buffer.reset(memory, [this](StepBuffer* unused) {
      std::lock_guard giving_back(mutex_);
      idle_.push_back(unused);
    });
    in_use_[key] = buffer;
    return buffer;
  }

 private:
  static constexpr size_t kMaxBuffers = 16;
  using Key = std::tuple<Device, uint64_t, std::thread::id>;

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<StepBuffer>> in_use_;
  std::vector<StepBuffer*> idle_;
  size_t made_ = 0;
};

// The host's side of one operation. The stream calls `step` before each kernel and after the last.
class StreamSteps {
 public:
  StreamSteps(StreamIo io, std::shared_ptr<StepBuffer> buffer)
      : io_(std::move(io)), buffer_(std::move(buffer)) {}

  uint64_t kernel_count() const {
    return (io_.size.value + StepBuffer::kBytes - 1) / StepBuffer::kBytes;
  }

  void step() {
    bool first = steps_ == 0, last = steps_++ == kernel_count();
    std::ranges::fill(buffer_->runs, kernels::Run{});
    if (outcome_.ok()) {
      outcome_ = attempt([&] {
        if (first) read_numbers();
        if (writes()) moved_ += move(std::exchange(gathered_, 0));
        uint64_t nbytes = std::min(size_ - moved_, StepBuffer::kBytes);
        if (writes()) return list_runs(gathered_ = nbytes);
        uint64_t arrived = move(nbytes);
        list_runs(arrived);
        moved_ += arrived;
        if (arrived < nbytes) size_ = moved_;
      });
    }
    if (!last) return;
    int64_t result = io_.result_for(outcome_, moved_);
    guarded_copy(reinterpret_cast<void*>(io_.result_cell), &result, sizeof result);
  }

 private:
  bool writes() const { return io_.direction == Direction::kWrite; }

  static uint64_t value_of(StreamIo::Number number) {
    if (number.cell != 0 && guarded_copy(&number.value, reinterpret_cast<void*>(number.cell),
                                         sizeof number.value) != sizeof number.value)
      throw Error(unmapped_address());
    if (number.value < 0) throw Error(Code::kInvalid, "the size or an offset is negative");
    return number.value;
  }

  void read_numbers() {
    size_ = value_of(io_.size);
    file_offset_ = value_of(io_.file_offset);
    uint64_t skip = value_of(io_.buffer_offset);
    if (size_ > static_cast<uint64_t>(io_.size.value) || file_offset_ + size_ > INT64_MAX)
      throw Error(Code::kInvalid, "the size has grown since the operation was queued");
    if (skip + size_ > io_.room) throw Error(Code::kDenied, "the I/O ends past its buffer");
    address_ = io_.base + skip;
  }

  // The buffer counts as ordinary host memory, so this calls no driver.
  uint64_t move(uint64_t nbytes) {
    if (nbytes == 0) return 0;
    Layout local;
    local.append(Span::contiguous(buffer_->data, nbytes));
    auto transfer = io_.file->start(
        io_.file->request_range(io_.direction, std::move(local), file_offset_ + moved_, !writes()),
        {.blocking = true, .may_end_early = !writes()});
    transfer->progress(now() + kForever);
    transfer->wait();
    require(transfer->outcome());
    return transfer->nbytes();
  }

  void list_runs(uint64_t nbytes) {
    for (uint64_t at = 0; at < nbytes; at += StepBuffer::kRunBytes) {
      kernels::Run& run = buffer_->runs[at / StepBuffer::kRunBytes];
      run = {address_ + moved_ + at, reinterpret_cast<uintptr_t>(buffer_->data + at),
             std::min(nbytes - at, StepBuffer::kRunBytes)};
      if (writes()) std::swap(run.to, run.from);
    }
  }

  const StreamIo io_;
  const std::shared_ptr<StepBuffer> buffer_;
  uint64_t steps_ = 0;
  uint64_t size_ = 0, file_offset_ = 0, address_ = 0;
  uint64_t moved_ = 0;
  uint64_t gathered_ = 0;  // What the last kernel of a write has put in the buffer.
  Status outcome_;
};

void take_step(void* argument) {
  using Held = std::shared_ptr<StreamSteps>;
  std::unique_ptr<Held> steps(static_cast<Held*>(argument));
  (*steps)->step();
}

}  // namespace

bool enqueue(const StreamIo& io) {
  Device device = io.stream.device;
  OnDevice driver(device);
  if (!driver->has_kernels()) return false;
  auto stream = reinterpret_cast<Driver::Stream>(io.stream.stream);
  if (driver->is_capturing(stream))
    throw Error(Code::kInvalid, "file I/O cannot be captured in a CUDA graph");
  if (!kernels_loaded(device)) return false;
  auto buffer = per_process<StepBuffers>().of(device, driver->id_of(stream));
  if (!buffer) return false;
  auto steps = std::make_shared<StreamSteps>(io, buffer);
  auto queue_step = [&] {
    auto held = std::make_unique<std::shared_ptr<StreamSteps>>(steps);
    driver->call_in_order(take_step, held.get(), stream);
    held.release();
  };
  queue_step();
  for (uint64_t i = 0; i < steps->kernel_count(); ++i) {
    uint64_t nbytes = std::min(io.size.value - i * StepBuffer::kBytes, StepBuffer::kBytes);
    auto runs = static_cast<uint32_t>((nbytes - 1) / StepBuffer::kRunBytes + 1);
    driver->launch({Driver::Kernel::kRuns, buffer->runs, runs, 1}, stream);
    // Without a step behind it, the kernel would outlive the claim on its buffer.
    if (Status status = attempt(queue_step); !status.ok()) {
      new std::shared_ptr(buffer);
      throw Error(std::move(status));
    }
  }
  return true;
}

}  // namespace ferry
