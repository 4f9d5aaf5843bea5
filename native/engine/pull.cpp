#include "engine/pull.hpp"

#include "memory/parallel_copy.hpp"

namespace ferry {

Plan PullSource::plan_into(std::span<const Extent> extents) const {
  Plan plan;
  plan.reserve(std::max(ranges.size(), extents.size()));
  auto next_from = ranges.begin();
  auto next_to = extents.begin();
  for (Extent from{0, 0}, to{0, 0};;) {
    while (from.length == 0 && next_from != ranges.end()) from = *next_from++;
    while (to.length == 0 && next_to != extents.end()) to = *next_to++;
    if (from.length == 0 && to.length == 0) return plan;
    uint64_t step = std::min(from.length, to.length);
    if (step == 0) throw Error(Code::kInvalid, "the source and the ranges differ in size");
    plan.add({from.offset, to.offset, step});
    from = {from.offset + step, from.length - step};
    to = {to.offset + step, to.length - step};
  }
}

PullSource mapped_source(Imports& imports, std::span<const SourceRun> runs) {
  PullSource source;
  source.ranges.reserve(runs.size());
  uint64_t segment = 0;
  Extent whole{0, 0};
  for (const SourceRun& run : runs) {
    if (source.mappings.empty() || run.segment != segment) {
      auto import = imports.find(segment = run.segment);
      if (!import) throw Error(Code::kPathRefused, "the owner could not map the source");
      whole = {source.layout.nbytes(), import->nbytes};
      source.layout.append(Span::contiguous(import->mapping.data(), import->nbytes));
      source.mappings.push_back(std::move(import));
    }
    if (run.position > whole.length || run.length > whole.length - run.position) {
      throw Error(Code::kOutOfRange, "a source range lies outside its segment");
    }
    source.ranges.push_back({whole.offset + run.position, run.length});
  }
  return source;
}

PullSource process_source(RingStream& writer, std::span<const SourceRun> runs) {
  constexpr uint64_t kAddressSpaceBytes = uint64_t{1} << 57;
  if (writer.peer().pid == 0) throw Error(Code::kPathRefused, "the writer's pid is not visible");
  // A request can outlive its writer, whose pid may then be another process's.
  if (!writer.peer_is_connected()) throw connection_error(0);
  PullSource source;
  source.layout.append(Span::contiguous(nullptr, kAddressSpaceBytes));
  source.ranges.reserve(runs.size());
  for (const SourceRun& run : runs) {
    if (run.position > kAddressSpaceBytes || run.length > kAddressSpaceBytes - run.position) {
      throw Error(Code::kPathRefused, "a source range has a tagged address");
    }
    source.ranges.push_back({run.position, run.length});
  }
  return source;
}

PullSource device_source(const DeviceImport& devices, std::span<const SourceRun> runs) {
  PullSource source;
  source.layout.reserve(runs.size());
  for (const SourceRun& run : runs) {
    source.layout.append(
        devices.translate(Span::contiguous(reinterpret_cast<void*>(run.position), run.length)));
  }
  source.ranges = {{0, source.layout.nbytes()}};
  return source;
}

void pull_from_writer(Context& context, RingStream& writer, Imports& imports, const Pull& pull) {
  auto still_wanted = [wanted = writer.wanted_pull(), number = pull.request.argument] {
    return *wanted == number ? Status{} : Status{Code::kCancelled, "the writer has cancelled"};
  };
  if (Status status = still_wanted(); !status.ok()) throw Error(status);

  bool mapped = pull.devices || (!pull.runs.empty() && pull.runs.front().segment != 0);
  if (!context.settings.transports.has(mapped ? Transport::kMapped : Transport::kCma)) {
    throw Error(Code::kPathRefused, "the owner does not allow this transport");
  }
  PullSource source = pull.devices ? device_source(*pull.devices, pull.runs)
                      : mapped     ? mapped_source(imports, pull.runs)
                                   : process_source(writer, pull.runs);
  Plan plan = source.plan_into(pull.extents);

  auto ended = std::make_shared<Operation>();
  auto copy = std::make_shared<ParallelCopy>(
      ParallelCopy::Terms{
          .to = &pull.region.layout(),
          .from = &source.layout,
          .source = mapped ? kHere : writer.peer().pid,
          .plan = &plan,
          .stores = pull.request.flags & Request::kLarge ? Stores::kStreaming : Stores::kCached,
          .gate = &pull.region,
          .check_source = still_wanted,
          .on_end = [ended](Status outcome) { ended->finish(std::move(outcome)); },
          .source_gate = pull.devices ? pull.devices->gate() : nullptr,
          .guard = {writer.wanted_pull().get(), pull.request.argument}},
      context.workers);
  copy->start_attended();
  copy->attend(*ended, now() + kForever);
  ended->wait();
  if (!ended->outcome().ok())
    throw Error(pull.region.closed() ? region_closed() : ended->outcome());
}

}  // namespace ferry
