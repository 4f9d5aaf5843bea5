#pragma once

#include <memory>

#include "base/gate.hpp"
#include "memory/cursor.hpp"
#include "memory/segment.hpp"
#include "net/network.hpp"

namespace ferry {

class Errand;
class Link;

// One request, from the moment a lane takes it until its reply.
struct Exchange {
  std::shared_ptr<Errand> errand;
  Request request;
  std::string body;
  // Our side of a read or write: `request.argument` bytes in all.
  const Layout* layout = nullptr;
  std::vector<Extent> extents;
  uint64_t nbytes = 0;
  // The owner needs these mapped first.
  std::vector<std::shared_ptr<Segment>> segments;
};

struct Answer {
  Status status;
  uint64_t value = 0;
  std::string body;
  uint16_t flags = 0;
};

// Work that a link carries to an owner, as one request or many.
class Errand : public Operation, public std::enable_shared_from_this<Errand> {
 public:
  struct Route {
    bool bulk = false;   // Worth spreading over several connections.
    bool write = false;  // Must land after the writes before it.
    bool alone = false;  // No other write may be in flight beside it.
  };

  Errand(std::shared_ptr<Link> link, Duration timeout)
      : link_(std::move(link)), timeout_(timeout) {}

  void progress(Instant deadline) override;

  // Fills in the next request, and says whether more follow. Runs under the link's lock.
  virtual bool next(Exchange& exchange, bool on_bulk_lane) = 0;
  virtual void answered(Answer& answer);
  // Every request has been answered. The errand finishes here, or is submitted again.
  virtual void all_answered() { finish({}); }
  virtual const char* why_stalled() const { return kPeerIsSilent; }

 protected:
  void settle() override;

  const std::shared_ptr<Link> link_;

 private:
  friend class Link;

  // The link's lock guards these.
  const Duration timeout_;
  Instant since_;
  Route route_;
  bool queued_ = false;
  unsigned in_flight_ = 0;
};

// A single request with no payload.
class Call final : public Errand {
 public:
  Call(std::shared_ptr<Link> link, Duration timeout, Request request)
      : Errand(std::move(link), timeout), request_(request) {}

  // Valid once the call has succeeded.
  Answer& answer() { return answer_; }

  bool next(Exchange& exchange, bool) override {
    exchange.request = request_;
    return false;
  }

  void answered(Answer& answer) override {
    Errand::answered(answer);
    answer_ = std::move(answer);
  }

 private:
  void settle() override;

  const Instant started_ = now();
  Request request_;
  Answer answer_;
};

}  // namespace ferry
