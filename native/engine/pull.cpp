#include "engine/pull.hpp"

#include "memory/parallel_copy.hpp"

namespace ferry {

PullSource mapped_source(Imports& imports, std::span<const SourceRun> runs) {
  PullSource source;
  source.layout.reserve(runs.size());
  uint64_t segment = 0;
  for (const SourceRun& run : runs) {
    if (source.mappings.empty() || run.segment != segment) {
      source.mappings.push_back(imports.find(segment = run.segment));
    }
    const Imports::Import* import = source.mappings.back().get();
    if (import == nullptr) throw Error(Code::kPathRefused, "the owner could not map the source");
    if (run.position > import->nbytes || run.length > import->nbytes - run.position) {
      throw Error(Code::kOutOfRange, "a source range lies outside its segment");
    }
    source.layout.append(Span::contiguous(import->mapping.data() + run.position, run.length));
  }
  return source;
}

PullSource process_source(RingStream& writer, std::span<const SourceRun> runs) {
  if (writer.peer().pid == 0) throw Error(Code::kPathRefused, "the writer's pid is not visible");
  // A request can outlive its writer, whose pid may then be another process's.
  if (!writer.peer_is_connected()) throw connection_error(0);
  PullSource source;
  source.layout.reserve(runs.size());
  for (const SourceRun& run : runs) {
    source.layout.append(Span::contiguous(reinterpret_cast<void*>(run.position), run.length));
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
  Plan plan;
  plan.reserve(pull.extents.size());
  for (const Extent& extent : pull.extents) plan.add({plan.nbytes(), extent.offset, extent.length});
  if (plan.nbytes() != source.layout.nbytes()) {
    throw Error(Code::kInvalid, "the source and the ranges differ in size");
  }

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
          .source_gate = pull.devices ? pull.devices->gate() : nullptr},
      context.workers);
  copy->start_attended();
  copy->attend(*ended, now() + kForever);
  ended->wait();
  if (!ended->outcome().ok())
    throw Error(pull.region.closed() ? region_closed() : ended->outcome());
}

}  // namespace ferry
