#pragma once

#include "engine/context.hpp"
#include "transport/ring_stream.hpp"

namespace ferry {

// One piece of a local write, whose extents have been checked against the region.
struct Pull {
  const Request& request;
  Region& region;
  std::span<const Extent> extents;
  std::span<const SourceRun> runs;
};

// The owner copies from the writer's memory. The writer never copies into the owner's, because a
// writer frozen between its check and its store could not be stopped by closing the region.
void pull_from_writer(Context& context, RingStream& writer, Imports& imports, const Pull& pull);

}  // namespace ferry
