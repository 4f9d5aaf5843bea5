#pragma once

#include <memory>

#include "base/clock.hpp"
#include "net/stream.hpp"
#include "streams/ucx/worker.hpp"

namespace ferry {

// Bytes travel through UCX. The tcp connection on which the two ends met carries their UCX
// addresses, and stays open to show the peer's death.
class UcxStream final : public Stream, private DeviceCarrier {
 public:
  UcxStream(const StreamType& type, const Stream& socket);

  void take_over(Handover handover) override;

  size_t send(std::span<const iovec> runs) override;
  size_t receive(std::span<const iovec> runs, bool raw) override;
  size_t send_hint() override;
  bool drain() override;
  uint64_t undelivered() override { return worker_.undelivered(); }
  DeviceCarrier* carrier_for(Device device) override {
    return worker_.supports(device) ? this : nullptr;
  }
  void on_signal() override;
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;

 private:
  uint64_t buffer_bytes() const override { return worker_.buffer_bytes(); }
  void use_buffers(Device device, std::shared_ptr<std::byte> memory) override {
    worker_.use_device(device, std::move(memory));
  }
  void replace_arrived(std::span<const std::byte> on_host) override {
    worker_.replace_arrived(on_host);
  }
  Span room_on_device() override { return room(true); }
  Span arrived_anywhere() override;
  void send_from_room(size_t nbytes) override;
  void consume_arrived(size_t nbytes) override { worker_.consume(nbytes, true); }

  Span room(bool on_device);
  void watch(int descriptor, int operation, uint32_t events);
  void wake_after(Duration nap);
  void exchange_addresses();
  // Whether the peer's greeting is overdue.
  bool unanswered() const;
  void progress();
  void throw_if_lost() const;

  // Declared before the worker, so that the peer sees the socket close only after UCX has.
  Handover socket_;
  ucx::Worker worker_;
  UniqueFd timer_;
  bool hung_up_ = false;
  bool send_blocked_ = false;
  Instant connected_at_;
  Instant last_event_ = now();
};

}  // namespace ferry
