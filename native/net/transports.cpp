#include "net/transports.hpp"

#include "net/stream.hpp"

namespace ferry {
namespace {

template <class Kind>
std::vector<const Kind*>& registered() {
  static auto* all = new std::vector<const Kind*>();
  return *all;
}

const CopyBackend* backend_for_devices = nullptr;

template <class Kind>
bool register_in_order(const Kind* added) {
  auto& all = registered<Kind>();
  all.push_back(added);
  std::ranges::sort(all, ByPriority(), [](const Kind* each) { return &each->info; });
  return true;
}

template <class Kind>
const Kind* find_by_bit(int bit) {
  auto& all = registered<Kind>();
  auto found = std::ranges::find(all, bit, [](const Kind* each) { return each->info.bit; });
  return found == all.end() ? nullptr : *found;
}

}  // namespace

std::unique_ptr<Stream> StreamType::accept(UniqueFd&) const { return nullptr; }
std::unique_ptr<Stream> StreamType::connect(const Token&, const Endpoint&) const { return nullptr; }
std::unique_ptr<Stream> StreamType::upgrade(const Upgrade&) const { return nullptr; }

bool add_transport(const StreamType* stream) { return register_in_order(stream); }

bool add_transport(const CopyBackend* backend) {
  return backend->for_devices ? (backend_for_devices = backend) != nullptr
                              : register_in_order(backend);
}

const std::vector<const StreamType*>& stream_types() { return registered<StreamType>(); }
const std::vector<const CopyBackend*>& copy_backends() { return registered<CopyBackend>(); }
const CopyBackend* device_backend() { return backend_for_devices; }
const StreamType* stream_type_with(int bit) { return find_by_bit<StreamType>(bit); }
const CopyBackend* copy_backend_with(int bit) { return find_by_bit<CopyBackend>(bit); }

bool uses(TransportSet transports, const StreamType& stream) {
  auto listed = [&](const CopyBackend* backend) { return transports.has(backend->info.bit); };
  return transports.has(stream.info.bit) || (stream.reach == StreamType::Reach::kThisHost &&
                                             std::ranges::any_of(copy_backends(), listed));
}

}  // namespace ferry
