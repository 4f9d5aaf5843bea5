#include "streams/ucx/worker.hpp"

#include <algorithm>
#include <tuple>

#include "base/clock.hpp"
#include "base/codec.hpp"
#include "base/secrets.hpp"
#include "base/status.hpp"
#include "streams/ucx/context.hpp"
#include "streams/ucx/fabric.hpp"

namespace ferry::ucx {

constexpr Duration kCloseTime = std::chrono::milliseconds(100);

Worker::Worker(bool loopback)
    : context_(context(loopback)),
      fabric_devices_(fabric_devices(context_.get())),
      memory_(Mapping::anonymous(2 * kChunks * kChunkBytes)) {
  require_room_for_worker(fabric_devices_);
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
  params.on_error = [](void* failure, void*, Result result) {
    *static_cast<Result*>(failure) = result;
  };
  params.argument = &failure_;
  void* made = nullptr;
  ucp_.check("ucp_ep_create", ucp_->ep_create(worker_, &params, &made));
  endpoint_ = made;
  send(0);
}

bool Worker::supports(Device device) {
  if (device.kind != Device::kCuda) return false;
  if (!supports_cuda_) {
    ContextFacts facts;
    ucp_->context_query(context_.get(), &facts);
    supports_cuda_ = facts.memory_types >> kCudaMemory & 1;
  }
  return *supports_cuda_;
}

void Worker::use_device(Device device, std::shared_ptr<std::byte> memory) {
  device_ = device;
  device_memory_ = std::move(memory);
}

std::optional<OnDevice> Worker::select_device() const {
  return device_memory_ ? std::optional<OnDevice>(std::in_place, device_) : std::nullopt;
}

Span Worker::memory_of(const Chunk& chunk, size_t begin, size_t end) const {
  if (!chunk.on_device) return Span::contiguous(chunk.data + begin, end - begin);
  return Span::contiguous(device_memory_.get() + (chunk.data - memory_.data()) + begin, end - begin,
                          device_);
}

RequestParams Worker::params_for(const Chunk& chunk) const {
  return {.mask = RequestParams::kHasMemoryType,
          .memory_type = chunk.on_device ? kCudaMemory : kHostMemory};
}

bool Worker::progress() {
  auto selected = select_device();
  return ucp_->worker_progress(worker_) > 0;
}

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

Span Worker::next_to_fill(bool on_device) {
  Chunk& chunk = outgoing_[sends_ % kChunks];
  if (!connected() || !sent(chunk) || failure_ != kOk) return {};
  chunk.on_device = on_device;
  return memory_of(chunk, 0, kChunkBytes);
}

void Worker::send(size_t nbytes) {
  auto selected = select_device();
  Chunk& chunk = outgoing_[sends_++ % kChunks];
  chunk.end = nbytes;
  RequestParams params = params_for(chunk);
  note_start(chunk, ucp_->tag_send_sync_nbx(endpoint_, memory_of(chunk, 0, nbytes).base, nbytes,
                                            ucp_.peer_id, &params));
}

uint64_t Worker::undelivered() {
  uint64_t nbytes = 0;
  for (Chunk& chunk : outgoing_) nbytes += sent(chunk) ? 0 : chunk.end;
  return nbytes;
}

void Worker::post_receive(Chunk& chunk) {
  chunk.begin = chunk.end = 0;
  auto selected = select_device();
  RequestParams params = params_for(chunk);
  params.mask |= RequestParams::kAlwaysRequest;
  std::byte* memory = memory_of(chunk, 0, kChunkBytes).base;
  note_start(chunk,
             ucp_->tag_recv_nbx(worker_, memory, kChunkBytes, ucp_.id, ~uint64_t{0}, &params));
}

Span Worker::arrived() {
  Chunk& chunk = incoming_[receives_ % kChunks];
  if (chunk.request != nullptr) {
    Received received{};
    Result result = ucp_->tag_recv_request_test(chunk.request, &received);
    if (result == kInProgress) return {};
    note_end(chunk, result);
    if (result == kOk && !greeted()) {
      consume(0);
      return arrived();
    }
    if (result == kOk) chunk.end = std::min(received.length, kChunkBytes);
  }
  return memory_of(chunk, chunk.begin, chunk.end);
}

void Worker::replace_arrived(std::span<const std::byte> on_host) {
  Chunk& chunk = incoming_[receives_ % kChunks];
  std::ranges::copy(on_host, chunk.data + chunk.begin);
  chunk.on_device = false;
}

void Worker::consume(size_t nbytes, bool for_device) {
  Chunk& chunk = incoming_[receives_ % kChunks];
  chunk.begin += nbytes;
  if (chunk.begin < chunk.end) return;
  ++receives_;
  chunk.on_device = for_device;
  post_receive(chunk);
}

void Worker::abandon() {
  count_abandoned_worker();
  // UCX's own thread still uses the context, and the worker's receives still name the buffers.
  new std::tuple(std::move(context_), std::move(memory_), std::move(device_memory_),
                 std::move(failure_cell_));
}

void Worker::shut_down() {
  if (connected() && !greeted() && fabric_devices_ > 0 && aborts_on_unanswered_endpoints())
    return abandon();
  std::optional<OnDevice> selected;
  if (device_memory_) attempt([&] { selected.emplace(device_); });
  ucp_.closing = true;
  Instant deadline = now() + kCloseTime;
  // The close is forced, which needs nothing from the peer.
  RequestParams params{.mask = RequestParams::kHasFlags, .flags = RequestParams::kForceClose};
  void* closing = connected() ? ucp_->ep_close_nbx(endpoint_, &params) : nullptr;
  if (result_of(closing) == kInProgress) {
    while (ucp_->request_check_status(closing) == kInProgress && now() < deadline)
      ucp_->worker_progress(worker_);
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
