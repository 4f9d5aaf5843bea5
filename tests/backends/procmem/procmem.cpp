// A copy back end that reads /proc/<pid>/mem. It shows that one folder and one `Case` add a
// transport.

#include <fcntl.h>
#include <unistd.h>

#include "net/transports.hpp"

namespace ferry {
namespace {

class MemFile final : public Import, public ForeignMemory {
 public:
  explicit MemFile(pid_t process)
      : file_(UniqueFd::open([path = "/proc/" + std::to_string(process) + "/mem"] {
          return open(path.c_str(), O_RDONLY | O_CLOEXEC);
        })) {
    if (!file_) throw Error(Code::kPathRefused, "its memory cannot be opened: " + errno_text());
  }

  const ForeignMemory* foreign() const override { return this; }

  void read(Cursor& to, Cursor& from, uint64_t nbytes) const override {
    while (nbytes > 0) {
      iovec out = to.take_run(Cursor(from).take_run(nbytes).iov_len);
      iovec in = from.take_run(out.iov_len);
      ssize_t got =
          pread(file_.get(), out.iov_base, out.iov_len, reinterpret_cast<off_t>(in.iov_base));
      if (got == 0) throw Error(Code::kPeerLost, "the peer has exited");
      if (got != static_cast<ssize_t>(out.iov_len)) throw Error(unmapped_address());
      nbytes -= got;
    }
  }

 private:
  const UniqueFd file_;
};

struct ProcMem final : CopyBackend {
  ProcMem() : CopyBackend({.name = "procmem", .bit = 31, .priority = 35, .automatic = false}) {}

  void probe(const PeerInfo& peer) const override { MemFile(peer.process.pid); }

  std::shared_ptr<Import> import_memory(const PeerInfo& peer, Imports&, std::string_view,
                                        Device) const override {
    return std::make_shared<MemFile>(peer.process.pid);
  }
};

const bool added = add_transport(new ProcMem());

}  // namespace
}  // namespace ferry
