#include "rma/errand.hpp"

#include "rma/link.hpp"

namespace ferry {

void Errand::progress(Instant deadline) { link_->drive(*this, deadline); }

void Errand::answered(Answer& answer) {
  if (!answer.status.ok()) finish(answer.status);
}

void Errand::settle() { link_->unwatch(*this); }

void Call::settle() {
  Errand::settle();
  link_->count(PeerSeries::kRequest, link_->transport(), outcome().code, 0, now() - started_);
}

}  // namespace ferry
