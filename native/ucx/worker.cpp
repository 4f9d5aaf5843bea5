#include "ucx/worker.hpp"

#include <algorithm>

#include "base/clock.hpp"
#include "base/secrets.hpp"
#include "base/status.hpp"
#include "ucx/context.hpp"
#include "wire/codec.hpp"

namespace ferry::ucx {

constexpr size_t kChunkBytes = 256 * KiB;
constexpr Duration kCloseTime = std::chrono::milliseconds(100);

Worker::Worker(bool loopback)
    : context_(context(loopback)), memory_(Mapping::anonymous(2 * kChunks * kChunkBytes)) {
  ucp_.id = Decoder(bytes_of(random_token())).get<uint64_t>();
  WorkerParams params;
  ucp_.check("ucp_worker_create", ucp_->worker_create(context_.get(), &params, &worker_));
  if (Result result = ucp_->worker_get_efd(worker_, &fd_); result != kOk) {
    shut_down();
    ucp_.check("ucp_worker_get_efd", result);
  }
  for (size_t i = 0; i < kChunks; ++i) {
    outgoing_[i].data = memory_.data() + i * kChunkBytes;
    incoming_[i].data = memory_.data() + (kChunks + i) * kChunkBytes;
    post_receive(incoming_[i]);
  }
}

std::string Worker::address() {
  void* bytes = nullptr;
  size_t length = 0;
  ucp_.check("ucp_worker_get_address", ucp_->worker_get_address(worker_, &bytes, &length));
  std::string copy = std::string(bytes_of(ucp_.id)).append(static_cast<char*>(bytes), length);
  ucp_->worker_release_address(worker_, bytes);
  return copy;
}

void Worker::connect(const std::string& peer_address) {
  EndpointParams params;
  ucp_.peer_id = Decoder(peer_address).get<uint64_t>();
  params.address = peer_address.data() + sizeof ucp_.peer_id;
  params.on_error = [](void* self, void*, Result result) {
    static_cast<Worker*>(self)->failure_ = result;
  };
  params.argument = this;
  void* made = nullptr;
  ucp_.check("ucp_ep_create", ucp_->ep_create(worker_, &params, &made));
  endpoint_ = made;
}

bool Worker::progress() { return ucp_->worker_progress(worker_) > 0; }

bool Worker::arm() { return ucp_->worker_arm(worker_) == kOk; }

void Worker::note_start(Chunk& chunk, void* request) {
  Result result = result_of(request);
  if (result == kInProgress) chunk.request = request;
  if (result < kOk) failure_ = result;
}

void Worker::note_end(Chunk& chunk, Result result) {
  ucp_->request_free(std::exchange(chunk.request, nullptr));
  if (result < kOk) failure_ = result;
}

bool Worker::sent(Chunk& chunk) {
  if (chunk.request == nullptr) return true;
  Result result = ucp_->request_check_status(chunk.request);
  if (result != kInProgress) note_end(chunk, result);
  return result != kInProgress;
}

std::span<std::byte> Worker::next_to_fill() {
  Chunk& chunk = outgoing_[sends_ % kChunks];
  return {chunk.data, connected() && sent(chunk) && failure_ == kOk ? kChunkBytes : 0};
}

void Worker::send(size_t nbytes) {
  Chunk& chunk = outgoing_[sends_++ % kChunks];
  chunk.end = nbytes;
  RequestParams params{.mask = RequestParams::kHostMemory};
  note_start(chunk, ucp_->tag_send_sync_nbx(endpoint_, chunk.data, nbytes, ucp_.peer_id, &params));
}

uint64_t Worker::undelivered() {
  uint64_t nbytes = 0;
  for (Chunk& chunk : outgoing_) nbytes += sent(chunk) ? 0 : chunk.end;
  return nbytes;
}

void Worker::post_receive(Chunk& chunk) {
  chunk.begin = chunk.end = 0;
  RequestParams params{.mask = RequestParams::kHostMemory | RequestParams::kAlwaysRequest};
  note_start(chunk,
             ucp_->tag_recv_nbx(worker_, chunk.data, kChunkBytes, ucp_.id, ~uint64_t{0}, &params));
}

std::span<std::byte> Worker::arrived() {
  Chunk& chunk = incoming_[receives_ % kChunks];
  if (chunk.request != nullptr) {
    Received received{};
    Result result = ucp_->tag_recv_request_test(chunk.request, &received);
    if (result == kInProgress) return {};
    note_end(chunk, result);
    if (result == kOk) chunk.end = std::min(received.length, kChunkBytes);
  }
  return {chunk.data + chunk.begin, chunk.end - chunk.begin};
}

void Worker::consume(size_t nbytes) {
  Chunk& chunk = incoming_[receives_ % kChunks];
  chunk.begin += nbytes;
  if (chunk.begin < chunk.end) return;
  ++receives_;
  post_receive(chunk);
}

void Worker::shut_down() {
  ucp_.closing = true;
  Instant deadline = now() + kCloseTime;
  // By force, which needs nothing from the peer.
  RequestParams params{.mask = RequestParams::kHasFlags, .flags = RequestParams::kForceClose};
  void* closing = connected() ? ucp_->ep_close_nbx(endpoint_, &params) : nullptr;
  if (result_of(closing) == kInProgress) {
    while (ucp_->request_check_status(closing) == kInProgress && now() < deadline) progress();
    ucp_->request_free(closing);
  }
  for (Chunk& chunk : incoming_) {
    if (chunk.request != nullptr) ucp_->request_cancel(worker_, chunk.request);
  }
  for (auto* chunks : {&outgoing_, &incoming_}) {
    for (Chunk& chunk : *chunks) {
      if (chunk.request != nullptr) ucp_->request_free(chunk.request);
    }
  }
  ucp_->worker_destroy(worker_);
}

}  // namespace ferry::ucx
