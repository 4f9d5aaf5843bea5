#pragma once

#include "engine/context.hpp"
#include "memory/plan.hpp"
#include "transport/ring_stream.hpp"

namespace ferry {

// The memory of a local peer, as `copy` takes it.
struct PullSource {
  // Throws unless these extents of a destination have as many bytes as the ranges.
  Plan plan_into(std::span<const Extent> extents) const;

  Layout layout;
  std::vector<Extent> ranges;  // Of the layout.
  std::vector<std::shared_ptr<const Imports::Import>> mappings;
};

PullSource mapped_source(Imports& imports, std::span<const SourceRun> runs);
PullSource process_source(RingStream& writer, std::span<const SourceRun> runs);
PullSource device_source(const DeviceImport& devices, std::span<const SourceRun> runs);

// One piece of a local write, whose extents have been checked against the region.
struct Pull {
  const Request& request;
  Region& region;
  std::span<const Extent> extents;
  std::span<const SourceRun> runs;
  DeviceImport* devices = nullptr;  // In which the runs lie, if the source is on a device.
};

// The owner copies from the writer's memory. The writer never copies into the owner's, because a
// writer frozen between its check and its store could not be stopped by closing the region.
void pull_from_writer(Context& context, RingStream& writer, Imports& imports, const Pull& pull);

}  // namespace ferry
