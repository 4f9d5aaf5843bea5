#include "rma/remote_op.hpp"

#include "rma/peer.hpp"

namespace ferry {

void RemoteOp::progress(Instant deadline) { peer_->progress(*this, deadline); }

void RemoteOp::on_response(Response& response) {
  if (!response.status.ok()) finish(response.status);
}

void RemoteOp::settle() { peer_->unwatch(*this); }

void Call::settle() {
  RemoteOp::settle();
  peer_->count(PeerSeries::kRequest, peer_->transport(), outcome().code, 0, now() - started_);
}

}  // namespace ferry
