#include "streams/ucx/fabric.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>

#include "base/status.hpp"
#include "memory/mapping.hpp"
#include "streams/ucx/library.hpp"

namespace ferry::ucx {
namespace {

// With its default queues a worker locks less than this for each device, but its pools can grow.
constexpr uint64_t kLockedBytesPerDevice = 128 * MiB;
constexpr int kMaxAbandonedWorkers = 4;

std::atomic<int> abandoned_workers{0};

uint64_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  uint64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kib;
  }
  return kib * KiB;
}

// Asking the kernel covers both the limit and the capability that lifts it. No page is touched.
bool may_lock(uint64_t nbytes) {
  Mapping trial = Mapping::anonymous(nbytes);
  return mlock2(trial.data(), nbytes, MLOCK_ONFAULT) == 0 || (errno != ENOMEM && errno != EPERM);
}

}  // namespace

size_t fabric_devices(void* context) {
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) throw_errno("open_memstream");
  library().context_print_info(context, stream);
  std::fclose(stream);
  std::unique_ptr<char, void (*)(void*)> owned(text, std::free);

  // UCX prints each resource as a transport and a device, such as rc_verbs/mlx5_0:1.
  std::set<std::string> devices;
  std::istringstream words(std::string(text, length));
  for (std::string word; words >> word;) {
    if (word.starts_with("rc_") || word.starts_with("ud_") || word.starts_with("dc_"))
      devices.insert(word.substr(word.find('/') + 1));
  }
  return devices.size();
}

void require_room_for_worker(size_t devices) {
  if (devices == 0) return;
  if (abandoned_workers >= kMaxAbandonedWorkers) {
    throw Error(Code::kUnavailable,
                "too many connections got no answer over the fabric, and this UCX cannot free "
                "them: restart the process, or install UCX 1.14 or later");
  }
  uint64_t needed = pinned_bytes() + devices * kLockedBytesPerDevice;
  if (!may_lock(needed)) {
    throw Error(Code::kUnavailable,
                "UCX needs " + std::to_string(needed / MiB) +
                    " MiB of locked memory for this connection and those that are open, which is "
                    "past the limit: set `ulimit -l unlimited`");
  }
}

bool aborts_on_unanswered_endpoints() {
  unsigned major, minor, release;
  library().get_version(&major, &minor, &release);
  return major == 1 && minor < 14;
}

void count_abandoned_worker() { ++abandoned_workers; }

}  // namespace ferry::ucx
