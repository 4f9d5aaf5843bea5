#include "net/peer_memory.hpp"

#include "wire/listing.hpp"

namespace ferry {

// Below these, a stream's second copy costs less than describing the memory.
constexpr uint64_t kMinPulledBytes = 32 * KiB;
constexpr uint64_t kMinPulledBlockBytes = 512;
constexpr const char* kNoDevices = "it cannot reach device memory";

bool ExportedMemory::pays(const Layout& layout, uint64_t nbytes, size_t blocks) {
  if (nbytes < kMinPulledBytes) return false;
  if (!layout.has_short_runs() && nbytes / std::max(blocks, layout.size()) >= kMinPulledBlockBytes)
    return true;
  // A stream would take device memory through the host, which costs more than any short runs.
  return layout.device_bytes() > layout.nbytes() / 2;
}

Export* ExportedMemory::by(const CopyBackend& backend, const Layout& layout) {
  auto [made, is_new] = exports_.try_emplace(&backend);
  if (is_new) made->second = backend.export_memory(layout);
  return made->second.get();
}

std::optional<ExportedMemory::Offer> ExportedMemory::offer(const Layout& layout,
                                                           TransportSet allowed,
                                                           Reasons* passed_over) {
  std::lock_guard lock(mutex_);
  const CopyBackend* devices = device_backend();
  for (const CopyBackend* backend : copy_backends()) {
    if (!allowed.has(backend->info.bit)) continue;
    // Memory that is partly on the host goes by two back ends, and has the name of the host's.
    bool reaches = !layout.on_device() ||
                   (devices && allowed.has(devices->info.bit) &&
                    (!layout.all_on_device() || devices->info.bit == backend->info.bit));
    Export* on_host = reaches ? by(*backend, layout) : nullptr;
    if (on_host == nullptr) {
      if (passed_over) (*passed_over)[&backend->info] = reaches ? backend->limit : kNoDevices;
      continue;
    }
    Offer offer{&backend->info, {}, on_host->segments()};
    Encoder out(offer.descriptor);
    out.put<uint8_t>(backend->info.bit);
    out.put_list<char>(on_host->descriptor());
    out.put_list<char>(layout.on_device() ? by(*devices, layout)->descriptor() : "");
    return offer;
  }
  return std::nullopt;
}

std::string ExportedMemory::describe(const Offer& offer, const Layout& layout) {
  std::string description = offer.descriptor;
  Encoder out(description);
  for (size_t i = 0; i < layout.size(); ++i) encode_span(out, layout[i]);
  return description;
}

std::string ExportedMemory::offer(const Layout& layout, const std::shared_ptr<Fabric>& fabric) {
  std::unique_lock lock(mutex_);
  std::erase_if(by_fabric_, [](const auto& entry) { return entry.first.expired(); });
  if (auto made = by_fabric_.find(fabric); made != by_fabric_.end())
    return made->second->descriptor();
  // The other peers do not wait while this one's memory is registered.
  lock.unlock();
  std::shared_ptr<Export> made = fabric->export_memory(layout);
  lock.lock();
  return by_fabric_.try_emplace(fabric, made).first->second->descriptor();
}

void ExportedMemory::revoke() {
  std::lock_guard lock(mutex_);
  for (const auto& [_, made] : std::exchange(by_fabric_, {})) made->revoke();
  for (const auto& [_, made] : std::exchange(exports_, {})) {
    if (made) made->revoke();
  }
}

std::string PeerMemory::why_not_allowed(Transport transport) const {
  if (!ours_.has(transport->bit)) return "not among this engine's transports";
  if (!peer_.capabilities.transports.has(transport->bit)) return "not among the peer's transports";
  return {};
}

std::string PeerMemory::why_not_usable(const CopyBackend& backend) const {
  if (std::string why = why_not_allowed(&backend.info); !why.empty()) return why;
  if (!trusted()) return "the peer runs as another user";
  return attempt([&] { backend.probe(peer_); }).cause;
}

TransportSet PeerMemory::exportable() const {
  return {trusted() ? ours_.bits & peer_.capabilities.transports.bits : 0};
}

const CopyBackend& PeerMemory::backend_of(std::string_view description) {
  const CopyBackend* backend = copy_backend_with(Decoder(description).get<uint8_t>());
  if (backend == nullptr) throw_malformed("it offered memory by an unknown transport");
  return *backend;
}

std::shared_ptr<const CopySource> PeerMemory::import(std::string_view description, Device near) {
  auto source = std::make_shared<CopySource>();
  Decoder in(description.substr(std::min<size_t>(1, description.size())));
  auto open = [&](const CopyBackend* backend, const std::string& descriptor) {
    std::string why = backend ? why_not_usable(*backend) : kNoDevices;
    if (!why.empty()) throw Error(Code::kPathRefused, why);
    std::shared_ptr<Import> import = backend->import_memory(peer_, segments_, descriptor, near);
    source->keepers.push_back(import);
    std::lock_guard lock(mutex_);
    for (auto& kept : import->worth_keeping()) recent_.insert(std::move(kept));
    return import;
  };
  std::string of_host, of_devices;
  in.get_list(of_host);
  in.get_list(of_devices);
  std::shared_ptr<Import> host = open(&backend_of(description), of_host);
  std::shared_ptr<Import> devices =
      of_devices.empty() ? nullptr : open(device_backend(), of_devices);
  source->foreign = host->foreign();
  source->gate = devices ? devices->gate() : host->gate();
  source->layout.reserve(in.rest().size() / 32);
  while (!in.rest().empty()) {
    Span span = decode_span(in);
    if (span.on_device() && !devices)
      throw_malformed("a span is on a device that it did not export");
    const Import& import = span.on_device() ? *devices : *host;
    span = import.translate(std::move(span));
    if (span.device.index == DeviceBounce::kUnmapped) source->bounce = import.bounce();
    source->layout.append(std::move(span));
  }
  return source;
}

void PeerMemory::tidy() {
  segments_.sweep();
  decltype(older_) expired;
  std::lock_guard lock(mutex_);
  expired = std::exchange(older_, std::exchange(recent_, {}));
}

void PeerMemory::clear() {
  segments_.clear();
  tidy();
  tidy();
}

}  // namespace ferry
