#pragma once

#include "transport/stream.hpp"

namespace ferry {

class TcpStream final : public Stream {
 public:
  explicit TcpStream(Descriptor socket);

  Transport transport() const override { return Transport::kTcp; }
  size_t send(std::span<const iovec> runs) override;
  size_t receive(std::span<const iovec> runs, bool raw) override;
  size_t send_hint() override { return 2 * MiB; }
  uint64_t undelivered() override;
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;

 private:
  bool connected_ = false;
};

}  // namespace ferry
