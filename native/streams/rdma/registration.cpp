#include "streams/rdma/registration.hpp"

#include "device/driver.hpp"
#include "memory/file_overlap.hpp"

namespace ferry::rdma {
namespace {

struct Charged {
  std::atomic<uint64_t> nbytes{0};
};

[[noreturn]] void refuse(const std::string& why) { throw Error(Code::kPathRefused, why); }

std::string too_little_locked_memory() {
  return "`ulimit -l` is " + std::to_string(verbs::locked_memory_limit() / KiB) +
         " KiB, too little to register the memory";
}

void require_safe_to_pin(const Range& range) {
  // Before Linux 5.12, a fork parts the parent from the pages that the port goes on using.
  if (verbs::library().ibv_is_fork_initialized() == verbs::kForkUnsafe)
    refuse("registered memory would not survive a fork: use Linux 5.12 or set RDMAV_FORK_SAFE=1");
  if (range.raw && maps_named_file(range.low, range.high))
    refuse("the memory is a mapped file, whose pages can be replaced");
}

}  // namespace

// The other half of the limit is left to the queues and buffers of further connections.
uint64_t registration_budget() { return verbs::locked_memory_limit() / 2; }

Registration::Registration(std::shared_ptr<Domain> domain, const Range& range, uint64_t address,
                           Access access, Owner owner)
    : domain_(std::move(domain)) {
  const verbs::Library& ibv = verbs::library();
  unsigned rights =
      (access == kPeerReads ? verbs::kRemoteRead : verbs::kLocalWrite) | verbs::kRelaxedOrdering;
  std::atomic<uint64_t>& charged = per_process<Charged>().nbytes;
  std::optional<OnDevice> device;
  if (range.device.kind == Device::kCuda) {
    if (auto buffer = device.emplace(range.device)->export_dmabuf(range.low, range.high)) {
      mr_ = ibv.ibv_reg_dmabuf_mr(domain_->pd(), buffer->offset, range.nbytes(), address,
                                  buffer->fd.get(), rights);
      if (mr_ != nullptr) return;
    }
  } else if (range.device.kind != Device::kHost) {
    refuse("no port reaches the memory of " + name_of(range.device));
  } else if (owner == kUsers) {
    require_safe_to_pin(range);
    if ((charged += charge_ = range.nbytes()) > registration_budget()) {
      charged -= charge_;
      refuse(too_little_locked_memory());
    }
  }
  // With nvidia-peermem, the kernel takes a device's address like any other.
  mr_ = ibv.ibv_reg_mr_iova2(domain_->pd(), reinterpret_cast<void*>(range.low), range.nbytes(),
                             address, rights);
  if (mr_ != nullptr) return;
  int number = errno;
  charged -= charge_;
  if (range.device.kind == Device::kCuda)
    refuse("neither dma-buf nor nvidia-peermem lets " + domain_->port().name + " reach " +
           name_of(range.device));
  if (number == ENOMEM && verbs::locked_memory_limit() != UINT64_MAX)
    refuse(too_little_locked_memory());
  refuse("ibv_reg_mr failed: " + errno_text(number));
}

Registration::~Registration() {
  verbs::library().ibv_dereg_mr(mr_);
  per_process<Charged>().nbytes -= charge_;
}

}  // namespace ferry::rdma
