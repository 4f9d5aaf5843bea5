// Cross-memory attach: the kernel copies between two processes, with process_vm_readv.

#include "net/transports.hpp"

namespace ferry {
namespace {

class ProcessMemory final : public Import, public ForeignMemory {
 public:
  explicit ProcessMemory(pid_t process) : process_(process) {}

  const ForeignMemory* foreign() const override { return this; }

  void read(Cursor& to, Cursor& from, uint64_t nbytes) const override {
    for (uint64_t copied; nbytes > 0; nbytes -= copied) {
      if ((copied = read_from_process(to, from, nbytes, process_)) > 0) continue;
      if (errno == EFAULT) throw Error(unmapped_address());
      throw Error(Code::kPathRefused, "the kernel refuses process_vm_readv: " + errno_text());
    }
  }

 private:
  const pid_t process_;
};

struct Cma final : CopyBackend {
  Cma() : CopyBackend({.name = "cma", .bit = 1, .priority = 40}) {}

  // The probe also shows that the pid is still the peer's.
  void probe(const PeerInfo& peer) const override {
    if (peer.process.pid == 0)
      throw Error(Code::kPathRefused, "the peer is in another pid namespace");
    Token seen{};
    SpanCursor here(Span::contiguous(&seen, sizeof seen));
    SpanCursor there(
        Span::contiguous(reinterpret_cast<void*>(peer.capabilities.probe), sizeof seen));
    ProcessMemory(peer.process.pid).read(here.cursor(), there.cursor(), sizeof seen);
    if (seen != peer.capabilities.token)
      throw Error(Code::kPathRefused, "the peer's pid names another process here");
  }

  std::shared_ptr<Import> import_memory(const PeerInfo& peer, Imports&, std::string_view,
                                        Device) const override {
    return std::make_shared<ProcessMemory>(peer.process.pid);
  }
};

const bool added = add_transport(new Cma());

}  // namespace
}  // namespace ferry
