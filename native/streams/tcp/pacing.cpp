#include "streams/tcp/pacing.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <atomic>
#include <cstdint>
#include <string_view>

namespace ferry {
namespace {

constexpr uint32_t kNearMicroseconds = 1000;

std::atomic<bool> system_uses_bbr{false};

bool choose(int socket, std::string_view algorithm) {
  return setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, algorithm.data(), algorithm.size()) == 0;
}

}  // namespace

void start_without_pacing(int socket) {
  char algorithm[16] = {};
  socklen_t length = sizeof algorithm - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, algorithm, &length);
  bool bbr = std::string_view(algorithm) == "bbr";
  system_uses_bbr = bbr;
  // Only Reno is sure to be open to unprivileged users.
  if (bbr && !choose(socket, "cubic")) choose(socket, "reno");
}

void resume_pacing_if_far(int socket) {
  tcp_info path{};
  socklen_t length = sizeof path;
  if (system_uses_bbr && getsockopt(socket, IPPROTO_TCP, TCP_INFO, &path, &length) == 0 &&
      path.tcpi_min_rtt > kNearMicroseconds) {
    choose(socket, "bbr");
  }
}

}  // namespace ferry
