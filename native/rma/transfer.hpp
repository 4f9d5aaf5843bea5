#pragma once

#include "device/parallel_copy.hpp"
#include "memory/transfer_request.hpp"
#include "rma/remote.hpp"

namespace ferry {

// A read, a write or a notification, from its start to its outcome. Its data moves first, and then
// the notification goes.
class Transfer final : public RemoteOp {
 public:
  struct Options {
    std::optional<std::string> notification;
    Duration timeout;
    bool blocking = false;             // The caller will wait, and makes progress inline.
    std::shared_ptr<Operation> ready;  // The device work that must run first, if any.
    bool bulk = false;                 // It is a part of something that is worth spreading.
  };

  // With no request it is a notification, which follows the remote's pending transfers.
  Transfer(std::shared_ptr<Remote> remote, std::optional<TransferRequest> request, Options options);

  // Throws before any byte moves, or not at all.
  void start();

  Transport transport() const { return transport_; }
  // Valid once done.
  Reasons passed_over() const;
  uint64_t nbytes() const { return request_ ? request_->plan.nbytes() : 0; }

  const Timings* timings() const override { return &timings_; }
  void progress(Instant deadline) override;
  bool next(InFlightRequest& sent, bool on_bulk_connection) override;
  void on_response(Response& response) override;
  void on_last_response() override;
  const char* why_stalled() const override;

 private:
  enum class Stage { kData, kNotify };

  std::shared_ptr<Transfer> self() {
    return std::static_pointer_cast<Transfer>(shared_from_this());
  }
  bool pulled() const { return transport_ != peer_->transport(); }
  bool spreads() const;
  Route data_route() const;
  void move_data(Remote::Path path, Peer::Start start);
  void move_data_later(Remote::Path path, Peer::Turn turn);
  void follow(const std::vector<std::shared_ptr<Transfer>>& earlier);
  void copy_from(std::shared_ptr<const CopySource> source);
  void read_through(const Remote::Path& path);
  void copy_ended(Status outcome);
  void offer_to(const std::shared_ptr<Fabric>& fabric);
  void choose_write_transport();
  void next_data_request(InFlightRequest& sent, bool on_bulk_connection);
  void list_source(InFlightRequest& sent, const Piece& piece);
  void data_landed();
  Status confirm() const override;
  void settle() override;

  const std::shared_ptr<Remote> remote_;
  std::optional<TransferRequest> request_;
  Options options_;
  Timings timings_;
  std::atomic<Transport> transport_{peer_->transport()};
  Stage stage_ = Stage::kData;
  std::atomic<size_t> waiting_for_{0};
  std::atomic<bool> awaits_turn_{false};

  std::shared_ptr<ParallelCopy> inline_copy_;  // Releases this transfer when the copy ends.
  ExportedMemory exported_;
  std::optional<ExportedMemory::Offer> offer_;  // Set for a write that the owner pulls.
  std::shared_ptr<Fabric> fabric_;              // Set if a blocking read goes through one.
  uint64_t listed_bytes_ = 0;  // How much of its source the pulls through a fabric have named.
  uint64_t pull_number_ = 0;
  bool pull_refused_ = false;
  Reasons refusals_;
};

}  // namespace ferry
