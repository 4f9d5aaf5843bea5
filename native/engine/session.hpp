#pragma once

#include "engine/context.hpp"
#include "transport/connection.hpp"

namespace ferry {

class Server;

// The owner's end of a connection. It answers one request after another, and trusts none.
class Session final : public Connection {
 public:
  Session(std::unique_ptr<Stream> stream, std::shared_ptr<Context> context,
          std::shared_ptr<Server> server);

  Duration linger() const override { return lingers_ ? kSpin : Duration{}; }

 private:
  void advance(bool signalled) override;
  void on_tidy() override;
  void on_closing(const Status& why) override;
  void on_closed(const Status& why) override;

  Routine serve();
  void admit();
  // Sets `payload_` if one follows the request or its reply.
  void handle();
  // Returns the size of `extents_`.
  uint64_t check_access(Direction direction) const;
  void prepare_payload();
  void map_segment();
  void accept_offer();
  void pull();
  void reply(uint64_t value = 0, std::string_view body = {}, uint16_t flags = 0);
  void refuse(const Status& why);
  void report_payload();

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<Server> server_;
  const bool trusted_;
  const Instant opened_ = now();
  Handshake handshake_;
  Routine routine_;
  bool admitted_ = false;
  bool between_frames_ = false;
  std::atomic<bool> lingers_{true};
  Imports imports_;
  RecentImports device_imports_;

  // Of the request in hand.
  Request request_;
  std::string body_;
  std::shared_ptr<Region> region_;
  std::vector<Extent> extents_;
  Payload payload_;
};

}  // namespace ferry
