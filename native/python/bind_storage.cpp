#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "device/copy.hpp"
#include "device/driver.hpp"
#include "memory/file_overlap.hpp"
#include "python/arrays.hpp"
#include "python/pending.hpp"
#include "storage/arena.hpp"
#include "storage/batch.hpp"
#include "storage/cufile_abi.hpp"
#include "storage/file.hpp"
#include "storage/stream_io.hpp"

namespace ferry::python {
namespace {

Direction direction_of(bool writes) { return writes ? Direction::kWrite : Direction::kRead; }

// Python's handle on a file. A verb's `keeper` is None if it is to block, and it then returns the
// count of bytes. Otherwise it returns a `Pending` that keeps the keeper alive.
class OpenFile {
 public:
  OpenFile(int fd, std::string name, std::optional<bool> direct, nb::handle timeout,
           const Disk::Limits& limits)
      : name_(std::move(name)),
        timeout_(timeout_from(timeout, kForever)),
        file_(titled("opening", name_, [&] {
          std::shared_ptr<File> file;
          without_gil([&] { file = std::make_shared<File>(fd, direct, limits); });
          return file;
        })) {
    fstat(fd, &identity_);
  }
  ~OpenFile() {
    if (!file_.inherited()) file_->close();
  }

  const std::shared_ptr<File>& file() const { return file_.shared(); }

  std::shared_ptr<FileTransfer> start(TransferRequest request,
                                      const FileTransfer::Options& options) const {
    bool writes = request.direction == Direction::kWrite;
    if (overwrites_own_mapping(identity_, writes, request.local, request.plan.blocks()))
      throw Error(Code::kInvalid,
                  "the buffer maps bytes of the file that overlap: go through a copy");
    return file_->start(std::move(request), options);
  }

  template <class Question>
  auto ask(Question question) const {
    return titled("a look at", name_, [&] { return std::invoke(question, *file_); });
  }

  nb::object move(bool writes, nb::handle buffers, nb::handle at, bool may_end_early,
                  nb::handle timeout, nb::handle keeper) {
    int64_t offset = offset_from(at);
    return run(writes, buffers, may_end_early, timeout, keeper, [&](Layout local) {
      return file_->request_range(direction_of(writes), std::move(local), offset, may_end_early);
    });
  }

  nb::object move_blocks(bool writes, nb::handle buffers, nb::handle local_offsets,
                         nb::handle file_offsets, nb::handle lengths, nb::handle timeout,
                         nb::handle keeper) {
    BufferRef lists;
    TransferRequest::Blocks blocks{lists.borrow_items<int64_t>(local_offsets),
                                   lists.borrow_items<int64_t>(file_offsets),
                                   lists.borrow_items<int64_t>(lengths)};
    return run(writes, buffers, false, timeout, keeper, [&](Layout local) {
      return file_->request_blocks(direction_of(writes), std::move(local), blocks);
    });
  }

  Pending start_sync(nb::handle keeper) {
    BufferRef::collect();
    auto buffer_ref = std::make_unique<BufferRef>();
    buffer_ref->keep_alive(keeper);
    auto sync = titled("sync of", name_, [&] { return file_->start_sync(); });
    return Pending(std::move(sync), "sync of", name_, std::move(buffer_ref));
  }

  void finish_writes() {
    if (!file_.inherited()) await_ends(file_->pending_writes());
  }

  void close(bool quietly) {
    if (file_.inherited()) return;
    if (quietly) file_->failures().dismiss();
    without_gil([this] { file_->close(); });
    BufferRef::collect();
    titled("closing", name_, [this] { require(file_->failures().take()); });
  }

 private:
  template <class MakeRequest>
  nb::object run(bool writes, nb::handle buffers, bool may_end_early, nb::handle timeout,
                 nb::handle keeper, MakeRequest&& make_request) {
    BufferRef::collect();
    const char* action = writes ? "write to" : "read from";
    bool background = !keeper.is_none();
    return titled(action, name_, [&]() -> nb::object {
      FileTransfer::Options options{.timeout = timeout_from(timeout, timeout_),
                                    .blocking = !background,
                                    .may_end_early = may_end_early,
                                    .may_go_unseen = background};
      auto buffer_ref = std::make_unique<BufferRef>();
      Layout local = buffer_ref->borrow(
          buffers, {.writable = !writes, .ready = &options.ready, .timeout = options.timeout});
      std::shared_ptr<FileTransfer> transfer;
      bool done = false;
      without_gil([&] {
        transfer = start(make_request(std::move(local)), options);
        if (!background) done = progress_and_wait(*transfer, now() + kForever);
      });
      if (background) {
        buffer_ref->keep_alive(keeper);
        return nb::cast(Pending(transfer, action, name_, std::move(buffer_ref)));
      }
      if (!done || !transfer->outcome().ok()) await(*transfer);
      return nb::int_(transfer->nbytes());
    });
  }

  const std::string name_;
  const Duration timeout_;
  Handle<File> file_;
  struct stat identity_{};
};

// The file, whether it writes, the address, size and file offset, and the cookie.
using Entry = std::tuple<OpenFile*, bool, uintptr_t, uint64_t, int64_t, int64_t>;

void submit(const Handle<Batch>& self, const std::vector<Entry>& entries) {
  Batch& batch = *self;
  without_gil([&] {
    for (const auto& [open, writes, address, size, offset, cookie] : entries) {
      Status status = attempt([&] {
        Span span = Span::contiguous(reinterpret_cast<void*>(address), size);
        span.device = device_holding(address);
        span.raw = !span.on_device();
        if (span.on_device()) blocks_under(span.device, address, address + size);
        Layout local;
        local.append(std::move(span));
        File& file = *open->file();
        TransferRequest request =
            file.request_range(direction_of(writes), std::move(local), offset, !writes);
        batch.add(cookie, open->start(std::move(request), {.may_end_early = !writes}));
      });
      if (!status.ok()) batch.add_failure(cookie, std::move(status));
    }
  });
}

// A count of bytes, or a negated errno.
int64_t result_of(const Batch::Ending& ending) {
  switch (ending.outcome.code) {
    case Code::kOk:
      return ending.nbytes;
    case Code::kFile:
      return -ending.outcome.number;
    case Code::kCancelled:
    case Code::kClosed:
      return -ECANCELED;
    case Code::kOutOfRange:
      return -EFAULT;
    case Code::kNoMemory:
      return -ENOMEM;
    default:
      return -EINVAL;
  }
}

// A count of bytes, a negated errno, or a negated error number of cuFile's.
int64_t stream_result_for(const Status& outcome, uint64_t nbytes) {
  switch (outcome.code) {
    case Code::kOk:
      return nbytes;
    case Code::kFile:
      return -outcome.number;
    case Code::kDenied:
      return -cufile::kInvalidMappingRange;
    case Code::kCancelled:
    case Code::kClosed:
      return -cufile::kHandleNotRegistered;
    default:
      return -cufile::kInvalidValue;
  }
}

// `numbers` are the size and the two offsets, each a value and a cell. `room` is None unless the
// buffer is registered.
bool enqueue_on_stream(const OpenFile& file, bool writes, uintptr_t base,
                       std::optional<uint64_t> room,
                       const std::array<std::pair<int64_t, uintptr_t>, 3>& numbers,
                       uintptr_t result_cell, uint64_t stream) {
  auto number = [&](size_t i) { return StreamIo::Number{numbers[i].first, numbers[i].second}; };
  bool queued = false;
  without_gil([&] {
    Device device = device_holding(base);
    uint64_t end = base + std::max<uint64_t>(number(0).value + number(2).value, 1);
    uint64_t allocated = blocks_under(device, base, end).back().end() - base;
    queued = enqueue({file.file(),
                      direction_of(writes),
                      {device, stream},
                      base,
                      std::min(allocated, room.value_or(allocated)),
                      number(0),
                      number(1),
                      number(2),
                      result_cell,
                      stream_result_for});
  });
  return queued;
}

void bind_batch(nb::module_& module) {
  using Self = const Handle<Batch>&;
  nb::class_<Handle<Batch>>(module, "Batch")
      .def("__init__", [](Handle<Batch>* self) { new (self) Handle(std::make_shared<Batch>()); })
      .def("__len__", [](Self self) { return self->size(); })
      .def("submit", submit, "entries"_a)
      .def(
          "wait",
          [](Self self, size_t count, double seconds) {
            bool enough = false;
            without_gil([&] { enough = self->wait_until(count, now() + from_seconds(seconds)); });
            return enough;
          },
          "count"_a, "seconds"_a)
      .def(
          "take",
          [](Self self, size_t most) {
            nb::list taken;
            for (const Batch::Ending& each : self->take(most)) {
              taken.append(nb::make_tuple(each.cookie, result_of(each)));
            }
            return taken;
          },
          "most"_a)
      .def("cancel", [](Self self) { without_gil([&] { self->cancel(); }); });
}

void bind_addresses(nb::module_& module) {
  module.def(
      "allocate_side_by_side",
      [](const std::vector<uint64_t>& sizes) {
        nb::list arrays;
        for (const auto& block : allocate_side_by_side(sizes))
          arrays.append(bytes_held_by(block, block.get(), sizes[arrays.size()]));
        return arrays;
      },
      "sizes"_a);
  // `peek` and `poke` stop short at an unmapped address.
  module.def(
      "peek",
      [](uintptr_t address, size_t nbytes) {
        std::string bytes(nbytes, 0);
        bytes.resize(guarded_copy(bytes.data(), reinterpret_cast<void*>(address), nbytes));
        return as_bytes(bytes);
      },
      "address"_a, "nbytes"_a);
  module.def(
      "poke",
      [](uintptr_t address, const nb::bytes& bytes) {
        return guarded_copy(reinterpret_cast<void*>(address), bytes.c_str(), bytes.size());
      },
      "address"_a, "contents"_a);
}

}  // namespace

void bind_storage(nb::module_& module) {
  nb::class_<Disk::Limits>(module, "DiskLimits")
      .def(nb::init<>())
      .def_rw("use_ring", &Disk::Limits::use_ring)
      .def_rw("ring_depth", &Disk::Limits::ring_depth)
      .def_rw("waiting_threads", &Disk::Limits::waiting_threads)
      .def_rw("threads_wanted", &Disk::Limits::threads_wanted)
      .def_rw("bytes_per_thread", &Disk::Limits::bytes_per_thread)
      .def_rw("chunk_bytes", &Disk::Limits::chunk_bytes);

  using Self = const OpenFile&;
  nb::class_<OpenFile>(module, "File")
      .def(nb::init<int, std::string, std::optional<bool>, nb::handle, const Disk::Limits&>(),
           "fd"_a, "name"_a, "direct"_a.none(), "timeout"_a.none(), "limits"_a)
      .def_prop_ro("nbytes", [](Self self) { return self.ask(&File::size); })
      .def(
          "is_cached",
          [](Self self, uint64_t offset, uint64_t nbytes) {
            return self.ask([&](File& file) { return file.is_cached({offset, nbytes}); });
          },
          "offset"_a, "nbytes"_a)
      .def_prop_ro("why_not_direct", [](Self self) { return self.ask(&File::why_not_direct); })
      .def_prop_ro("why_no_ring", [](Self self) { return self.ask(&File::why_no_ring); })
      .def_prop_ro("why_no_gpu_direct",
                   [](Self self) { return self.ask(&File::why_no_gpu_direct); })
      .def_prop_ro("route",
                   [](Self self) -> std::optional<std::string> {
                     if (auto route = self.file()->last_route()) return route->name();
                     return std::nullopt;
                   })
      .def("move", &OpenFile::move, "writes"_a, "buffers"_a.none(), "offset"_a.none(),
           "may_end_early"_a, "timeout"_a.none(), "keeper"_a.none())
      .def("move_blocks", &OpenFile::move_blocks, "writes"_a, "buffers"_a.none(), "local_offsets"_a,
           "file_offsets"_a, "lengths"_a, "timeout"_a.none(), "keeper"_a.none())
      .def(
          "count_in",
          [](Self self, const Handle<Metrics>& metrics) {
            self.file()->count_in(metrics.shared());
          },
          "metrics"_a)
      .def("enqueue", enqueue_on_stream, "writes"_a, "base"_a, "room"_a.none(), "numbers"_a,
           "result_cell"_a, "stream"_a)
      .def("start_sync", &OpenFile::start_sync, "keeper"_a)
      .def("finish_writes", &OpenFile::finish_writes)
      .def("close", &OpenFile::close, "quietly"_a);

  module.def(
      "file_transfer_facts",
      [](const Pending& pending) -> nb::tuple {
        auto* transfer = dynamic_cast<FileTransfer*>(&pending.operation());
        if (transfer == nullptr) return nb::make_tuple("fsync", 0);
        return nb::make_tuple(transfer->route().name(), transfer->nbytes());
      },
      "transfer"_a);

  bind_batch(module);
  bind_addresses(module);
}

}  // namespace ferry::python
