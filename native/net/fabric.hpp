#pragma once

// Reading the memory of a peer on another host without its threads. Unlike a copy back end's, these
// reads go on in the background, and only the connection that made the keys can use them.

#include <functional>

#include "base/expiry.hpp"
#include "base/gate.hpp"
#include "memory/plan.hpp"
#include "net/transports.hpp"

namespace ferry {

// A peer's export: the bytes of its layout, end to end.
class FabricImport {
 public:
  // Everything that a read points to must live until `on_end` has been called.
  struct Read {
    const Layout* to;
    Plan* plan;     // It has at least one byte, and lies inside the export.
    Gate* gate;     // The destination's gate. The read ends with kCancelled if it closes.
    Expiry expiry;  // The same once this has passed.
    std::function<void()> on_progress;
    // Called once, on any thread and perhaps at once. After kPathRefused the stream can take over.
    std::function<void(Status)> on_end;
  };

  virtual ~FabricImport() = default;
  virtual uint64_t nbytes() const = 0;
  virtual void start(Read read) = 0;
};

// What a stream over such a network offers beside its bytes. Any thread may use it, and it may
// outlive its stream. A call that cannot work throws kPathRefused with the reason.
class Fabric {
 public:
  // A write or a message below this size costs less to copy than to export.
  static constexpr uint64_t kMinExportedBytes = 256 * KiB;

  virtual ~Fabric() = default;
  // It has the name of the stream.
  virtual Transport transport() const = 0;
  // Lets the peer read these bytes and no others. It takes too long for a reactor.
  virtual std::shared_ptr<Export> export_memory(const Layout& layout) = 0;
  virtual std::shared_ptr<FabricImport> import_memory(std::string_view descriptor) = 0;
  // Empty while some link works, or soon may.
  virtual std::string why_down() = 0;
  // Lets a waiting thread take completions itself, for as long as that beats sleeping.
  virtual void poll(const Gate& end, Instant deadline) = 0;
};

}  // namespace ferry
