#pragma once

#include <memory>

#include "base/gate.hpp"
#include "memory/cursor.hpp"
#include "memory/segment.hpp"
#include "net/network.hpp"

namespace ferry {

class RemoteOp;
class Peer;

// One request, from the moment a connection takes it until its reply.
struct InFlightRequest {
  bool writes() const { return is_write(request.op); }

  std::shared_ptr<RemoteOp> op;
  Request request;
  std::string body;
  // The local memory of a read or write: `request.argument` bytes in all.
  const Layout* layout = nullptr;
  std::vector<Extent> extents;
  uint64_t nbytes = 0;
  // Segments that the owner must map before it handles the request.
  std::vector<std::shared_ptr<Segment>> segments;
  uint64_t number = 0;               // Its place among the requests of its connection.
  bool bulk = false;                 // Any connection may send it again.
  Instant since;                     // When it was sent, if it writes or there are several paths.
  Instant expires;                   // The owner stores no byte of a write after this.
  uint64_t most_bytes = UINT64_MAX;  // What its connection asks for.
  // A later write on the first connection could overtake this one.
  bool unordered = false;
};

struct Response {
  Status status;
  uint64_t value = 0;
  std::string body;
  uint16_t flags = 0;
};

// An operation that a `Peer` sends to an owner, as one request or many.
class RemoteOp : public Operation, public std::enable_shared_from_this<RemoteOp> {
 public:
  struct Route {
    bool bulk = false;   // Worth spreading over several connections.
    bool write = false;  // Must land after the writes before it.
    bool alone = false;  // No other write may be in flight beside it.
  };

  RemoteOp(std::shared_ptr<Peer> peer, Duration timeout)
      : peer_(std::move(peer)), timeout_(timeout), lifetime_(std::max(timeout, kMinLifetime)) {}

  void progress(Instant deadline) override;

  // Fills in the next request, and says whether more follow. Runs under the `Peer`'s lock.
  virtual bool next(InFlightRequest& sent, bool on_bulk_connection) = 0;
  virtual void on_response(Response& response);
  // Every request has been answered. The operation finishes here, or is submitted again.
  virtual void on_last_response() { finish({}); }
  virtual const char* why_stalled() const { return kPeerIsSilent; }
  // Valid once done. Until then, bytes that it has sent may still land in the owner.
  Instant lands_until() const { return lands_until_; }

 protected:
  void settle() override;

  const std::shared_ptr<Peer> peer_;

 private:
  friend class Peer;

  // Timeouts are checked no more often than this.
  static constexpr Duration kMinLifetime = std::chrono::milliseconds(50);

  // The `Peer`'s lock guards the members below.
  const Duration timeout_;
  Duration lifetime_;  // That of each write request. It grows if the link is slower than that.
  Instant lands_until_;
  Instant since_;
  Route route_;
  bool queued_ = false;
  unsigned in_flight_ = 0;
};

// A single request with no payload.
class Call final : public RemoteOp {
 public:
  Call(std::shared_ptr<Peer> peer, Duration timeout, Request request, std::string body = {})
      : RemoteOp(std::move(peer), timeout), request_(request), body_(std::move(body)) {}

  // Valid once the call has succeeded.
  Response& response() { return response_; }

  bool next(InFlightRequest& sent, bool) override {
    sent.request = request_;
    sent.body = std::move(body_);
    return false;
  }

  void on_response(Response& response) override {
    RemoteOp::on_response(response);
    response_ = std::move(response);
  }

 private:
  void settle() override;

  const Instant started_ = now();
  Request request_;
  std::string body_;
  Response response_;
};

}  // namespace ferry
