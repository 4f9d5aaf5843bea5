#pragma once

#include "base/codec.hpp"
#include "copy/device_ipc/export_socket.hpp"
#include "device/driver.hpp"
#include "net/transports.hpp"

namespace ferry {

// A stretch of device memory as its owner describes it.
struct SharedBlock {
  enum Sharing : uint64_t {
    kByHandle,
    kFirstChunk,  // A chunk's handle is only an id: its descriptor comes through the socket.
    kNextChunk,   // It is mapped right behind the chunk before it.
    kBounced,     // The owner copies it into a buffer that has a handle.
  };

  Driver::Block block;
  Device device;
  Driver::Uuid uuid;
  Sharing sharing;
  Driver::Handle handle;
};

// The first byte of a request on an export's socket.
enum class ExportRequest : uint8_t {
  kChunk,   // Then a block's index. The reply has its descriptor.
  kBounce,  // Then spans. The reply is the handle of a buffer that holds their bytes.
};

// The device spans of a layout, offered to local peers. A peer in this same process cannot open our
// handles, so it uses the addresses themselves, under a pin on this gate.
class DeviceExport final : public Export,
                           public Gate,
                           public std::enable_shared_from_this<DeviceExport> {
 public:
  // Null unless the export is this process's own.
  static std::shared_ptr<DeviceExport> in_this_process(const Token& token);

  explicit DeviceExport(const Layout& layout);

  // The first call asks the driver for the handles.
  std::string descriptor() override;
  void revoke() override;

 private:
  struct Range {
    Device device;
    uint64_t low;
    uint64_t high;
  };

  void describe();
  void add_blocks(const Range& range);
  bool add_chunks(SharedBlock shared, std::span<const Driver::Block> blocks);
  ExportReply answer(std::string_view request);
  ExportReply bounce(Decoder spans);
  void settle() override;

  const Token token_ = random_token();
  std::vector<Range> ranges_;

  std::mutex mutex_;
  bool described_ = false;
  std::vector<SharedBlock> blocks_;  // Both their starts and their ends ascend.
  std::string why_not_;
  std::optional<ExportSocket> socket_;
};

}  // namespace ferry
