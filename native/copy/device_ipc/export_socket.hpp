#pragma once

// A local socket beside an export of device memory. Through it importers ask for what a
// description cannot hold, and an open connection shows that its importer still uses the memory.

#include <functional>
#include <memory>

#include "base/secrets.hpp"
#include "base/unique_fd.hpp"

namespace ferry {

struct ExportReply {
  std::string body;
  UniqueFd descriptor;
  std::shared_ptr<const void> keeper;  // The exporter holds it until the importer hangs up.
};

// One thread serves all the sockets of a process, and runs only while there are any.
class ExportSocket {
 public:
  // The handler runs on that thread, and what it throws is passed to the importer.
  using Handler = std::function<ExportReply(std::string_view request)>;
  struct State;

  ExportSocket(const Token& name, Handler handler);
  ExportSocket(const ExportSocket&) = delete;
  ~ExportSocket() { close(nullptr); }

  // Refuses new importers. `on_released` runs once the last has hung up, and here if none is left.
  void close(std::function<void()> on_released);

 private:
  std::shared_ptr<State> state_;
};

// An importer's connection. Every failure throws kPathRefused.
class ExportConnection {
 public:
  static constexpr size_t kMaxRequestBytes = 64 * 1024;

  // Connecting does not wait for the exporter.
  explicit ExportConnection(const Token& name);
  // Waits for a second at most, since the exporter may be frozen.
  ExportReply ask(std::string_view request);

 private:
  UniqueFd socket_;
};

}  // namespace ferry
