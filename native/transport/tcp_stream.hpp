#pragma once

#include <memory>

#include "transport/stream.hpp"

namespace ferry {

class TcpStream final : public Stream {
 public:
  explicit TcpStream(Descriptor socket);
  ~TcpStream() override;

  Transport transport() const override { return Transport::kTcp; }
  size_t send(std::span<const iovec> runs, Options options) override;
  size_t receive(std::span<const iovec> runs, Options options) override;
  bool drain() override;
  uint64_t undelivered() override;
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;
  void tidy() override;

 private:
  struct PagePipe;

  size_t send_pages(std::span<const iovec> runs);

  bool connected_ = false;
  std::unique_ptr<PagePipe> pipe_;
  size_t in_pipe_ = 0;
  bool pipe_used_ = false;
  bool pipe_refused_ = false;
};

}  // namespace ferry
