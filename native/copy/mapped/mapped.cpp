// A peer maps the segments that hold the memory, and copies from its mapping.

#include "base/codec.hpp"
#include "net/transports.hpp"

namespace ferry {
namespace {

struct Place {
  uint64_t segment;
  uintptr_t address;  // The segment's address in its owner's process.
};

class MappedExport final : public Export {
 public:
  explicit MappedExport(std::vector<std::shared_ptr<Segment>> segments)
      : segments_(std::move(segments)) {}

  std::string descriptor() override {
    std::string places;
    for (const auto& segment : segments_)
      places += bytes_of(Place{segment->id(), reinterpret_cast<uintptr_t>(segment->data())});
    return places;
  }

  std::vector<std::shared_ptr<Segment>> segments() const override { return segments_; }

 private:
  std::vector<std::shared_ptr<Segment>> segments_;
};

class MappedImport final : public Import {
 public:
  MappedImport(Imports& segments, std::string_view descriptor) {
    for (Decoder in(descriptor); !in.rest().empty();) {
      auto place = in.get<Place>();
      if (!(by_address_[place.address] = segments.find(place.segment))) {
        throw Error(Code::kPathRefused,
                    "the peer's memory could not be passed or mapped (raise `ulimit -n`)");
      }
    }
  }

  Span translate(Span span) const override {
    auto [low, high] = span.reach();
    if (auto after = by_address_.upper_bound(low); after != by_address_.begin()) {
      const auto& [theirs, segment] = *std::prev(after);
      if (low < high && high - theirs <= segment->nbytes) {
        span.base = segment->mapping.data() + (reinterpret_cast<uintptr_t>(span.base) - theirs);
        return span;
      }
    }
    throw Error(Code::kPathRefused, "a buffer lies outside the peer's segments");
  }

 private:
  std::map<uintptr_t, std::shared_ptr<const Imports::Import>> by_address_;
};

struct Mapped final : CopyBackend {
  Mapped()
      : CopyBackend({.name = "mapped", .bit = 0, .priority = 50},
                    "the region's memory is not all from engine.empty") {}

  std::shared_ptr<Export> export_memory(const Layout& layout) const override {
    std::vector<std::shared_ptr<Segment>> segments;
    for (size_t i = 0; i < layout.size(); ++i) {
      if (layout[i].on_device()) continue;
      auto [low, high] = layout[i].reach();
      std::shared_ptr<Segment> segment = Segment::holding(low, high);
      if (!segment) return nullptr;
      if (std::ranges::find(segments, segment) == segments.end()) segments.push_back(segment);
    }
    return std::make_shared<MappedExport>(std::move(segments));
  }

  std::shared_ptr<Import> import_memory(const PeerInfo&, Imports& segments,
                                        std::string_view descriptor, Device) const override {
    return std::make_shared<MappedImport>(segments, descriptor);
  }
};

const bool added = add_transport(new Mapped());

}  // namespace
}  // namespace ferry
