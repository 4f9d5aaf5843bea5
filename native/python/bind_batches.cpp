#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "addressing/block_list.hpp"
#include "addressing/region_map.hpp"
#include "python/integers.hpp"
#include "python/pending_compound.hpp"
#include "rma/transfer_engine.hpp"

namespace ferry::python {
namespace {

// A local read up to this size is over before another thread could have used the GIL.
constexpr uint64_t kBatchKeepsGilBytes = 32 * KiB;

Direction batch_direction(bool writes) { return writes ? Direction::kWrite : Direction::kRead; }

void make_batch(AddressBatch* self, bool writes, nb::handle local, nb::handle remote,
                nb::handle lengths) {
  Integers here(local, "the local addresses"), there(remote, "the peer's addresses");
  Integers sizes(lengths, "the lengths");
  if (here.size() != there.size() || (sizes.size() != here.size() && !sizes.scalar())) {
    throw Error(Code::kInvalid,
                "a batch has lists of unequal length: " + std::to_string(here.size()) +
                    " local addresses, " + std::to_string(there.size()) + " of the peer and " +
                    std::to_string(sizes.size()) + " lengths");
  }
  std::vector<AddressBlock> blocks(here.size());
  for (size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = {here[i], there[i], sizes[sizes.scalar() ? 0 : i]};
  new (self) AddressBatch(batch_direction(writes), std::move(blocks));
}

// Each row of the result is a `Row`'s members.
template <class Row>
auto table_of(std::span<const Row> rows) {
  using Table = nb::ndarray<nb::numpy, int64_t, nb::ndim<2>>;
  auto* copy = new std::vector<Row>(rows.begin(), rows.end());
  nb::capsule owner(copy, [](void* held) noexcept { delete static_cast<std::vector<Row>*>(held); });
  return Table(copy->data(), {rows.size(), sizeof(Row) / sizeof(int64_t)}, owner);
}

// The address and size of each buffer, and the offset of each block in them all.
auto local_buffers_of(const AddressBatch& batch) {
  std::pair<std::vector<std::pair<uintptr_t, uint64_t>>, std::vector<uint64_t>> result;
  LocalMemory memory(batch.blocks());
  for (size_t i = 0; i < memory.layout.size(); ++i)
    result.first.emplace_back(memory.layout[i].reach().first, memory.layout[i].nbytes);
  for (const AddressBlock& block : batch.blocks())
    result.second.push_back(memory.next_offset(block));
  return result;
}

void make_block_list(BlockList* self, nb::ndarray<const int64_t, nb::ndim<2>> table) {
  bool strided = table.shape(1) == 5;
  if (!strided && table.shape(1) != 3) throw Error(Code::kInvalid, "a row has 3 or 5 numbers");
  std::vector<BlockList::Row> rows(table.shape(0));
  for (size_t i = 0; i < rows.size(); ++i) {
    auto cell = [&](size_t column) { return static_cast<uint64_t>(table(i, column)); };
    rows[i] = {{cell(0), cell(1), cell(2)}, cell(strided ? 3 : 1), strided ? cell(4) : 1};
  }
  new (self) BlockList(std::move(rows));
}

// A batch that remembers the blocks from which it was made.
struct PickedBatch : AddressBatch {
  struct Pair {
    BlockList::Block local, remote;
  };
  std::vector<Pair> pairs;
};

PickedBatch pick_batch(bool writes, const BlockList& local, nb::handle local_indices,
                       const BlockList& remote, nb::handle remote_indices) {
  Integers here(local_indices, "the local indices"), there(remote_indices, "the remote indices");
  if (here.size() != there.size() || here.size() == 0 || here.scalar() || there.scalar())
    throw Error(Code::kInvalid, "the two sides need lists of as many blocks, and at least one");
  std::vector<PickedBatch::Pair> pairs(here.size());
  std::vector<AddressBlock> blocks(here.size());
  for (size_t i = 0; i < pairs.size(); ++i) {
    auto& [ours, theirs] = pairs[i] = {local.at(here[i]), remote.at(there[i])};
    if (ours.length != theirs.length)
      throw Error(Code::kInvalid, "the two sides need blocks of the same lengths");
    blocks[i] = {ours.address, theirs.address, ours.length};
  }
  return {{batch_direction(writes), std::move(blocks)}, std::move(pairs)};
}

struct NamedRegionMap : RegionMap {
  std::string peer;
  std::shared_ptr<Context> context;
};
using RegionMapHandle = Handle<NamedRegionMap>;

void make_region_map(RegionMapHandle* self, const Handle<TransferEngine>& engine, std::string peer,
                     const std::vector<std::tuple<uint64_t, uint64_t, Handle<Remote>*>>& regions,
                     const Handle<Remote>* inbox) {
  std::vector<RegionMap::Entry> entries;
  for (auto [start, end, remote] : regions) entries.push_back({start, end, remote->shared()});
  new (self) RegionMapHandle(std::make_shared<NamedRegionMap>(
      NamedRegionMap{{std::move(entries), inbox ? inbox->shared() : nullptr},
                     std::move(peer),
                     engine->context()}));
}

const char* batch_action(const AddressBatch& batch) {
  return batch.direction() == Direction::kWrite ? "write to" : "read from";
}

bool try_read_batch(const RegionMapHandle& map, const AddressBatch& batch) {
  if (batch.nbytes() <= kBatchKeepsGilBytes) return map->try_read_directly(batch);
  bool done = false;
  without_gil([&] { done = map->try_read_directly(batch); });
  return done;
}

// Cancelling `whole`, on any thread, ends the call.
void move_batch(const RegionMapHandle& map, const AddressBatch& batch, nb::handle timeout,
                PendingCompound& whole) {
  titled(batch_action(batch), map->peer, [&] {
    Duration limit = timeout_from(timeout, map->context->settings.timeout);
    auto pin = std::make_shared<Gate::Pin>(&whole.compound());
    if (!*pin) throw Error(Code::kCancelled, "it was cancelled");
    if (try_read_batch(map, batch)) return;
    std::shared_ptr<Operation> operation;
    bool done = false;
    without_gil([&] {
      operation = map->start(batch, {.timeout = limit, .blocking = true});
      whole.compound().add(operation, std::move(pin), false);
      done = progress_and_wait(*operation, now() + kForever);
    });
    if (!done || !operation->outcome().ok()) await(*operation);
  });
}

// The operation keeps `keeper` alive until it has ended.
PendingCompound start_batch(const RegionMapHandle& map, const AddressBatch& batch,
                            std::optional<nb::bytes> notify, nb::handle timeout, bool reports,
                            nb::handle keeper) {
  const char* action = notify && batch.given().empty() ? "notification to" : batch_action(batch);
  return titled(action, map->peer, [&] {
    BufferRef::collect();
    RegionMap::Options options{.timeout = timeout_from(timeout, map->context->settings.timeout),
                               .failures = reports ? map->context->failures : nullptr};
    if (notify) options.notification = as_string(*notify);
    auto kept = std::make_unique<BufferRef>();
    kept->keep_alive(keeper);
    std::shared_ptr<Operation> operation;
    without_gil([&] { operation = map->start(batch, std::move(options)); });
    return PendingCompound(std::move(operation), action, map->peer, std::move(kept));
  });
}

}  // namespace

void bind_batches(nb::module_& module) {
  using Self = const AddressBatch&;
  nb::class_<AddressBatch>(module, "AddressBatch")
      .def("__init__", make_batch, "writes"_a, "local"_a, "remote"_a, "lengths"_a)
      .def_prop_ro("writes", [](Self self) { return self.direction() == Direction::kWrite; })
      .def_prop_ro("nbytes", &AddressBatch::nbytes)
      .def("blocks", [](Self self) { return table_of(self.blocks()); })
      .def("given", [](Self self) { return table_of(self.given()); })
      .def("local_buffers", local_buffers_of);

  nb::class_<BlockList>(module, "BlockList").def("__init__", make_block_list, "rows"_a);
  nb::class_<PickedBatch, AddressBatch>(module, "PickedBatch")
      .def("pairs", [](const PickedBatch& self) { return table_of(std::span(self.pairs)); });
  module.def("pick_batch", pick_batch, "writes"_a, "local"_a, "local_indices"_a, "remote"_a,
             "remote_indices"_a);

  nb::class_<RegionMapHandle>(module, "RegionMap")
      .def("__init__", make_region_map, "engine"_a, "peer"_a, "regions"_a, "inbox"_a.none())
      .def("try_read", try_read_batch, "batch"_a)
      .def("move", move_batch, "batch"_a, "timeout"_a.none(), "whole"_a)
      .def("start", start_batch, "batch"_a, "notify"_a.none(), "timeout"_a.none(), "reports"_a,
           "keeper"_a.none());
}

}  // namespace ferry::python
