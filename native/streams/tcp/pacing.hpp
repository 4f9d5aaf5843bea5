#pragma once

namespace ferry {

// Where the system's congestion control is BBR, it paces each packet with a timer. On a local
// network that costs a third of the speed and avoids no long queue. Pacing cannot be switched off
// once it has begun, so our sockets start without BBR, and return to it if the peer is far away.
// Any other choice of the system's stands.

// Call it before connecting or listening.
void start_without_pacing(int socket);
// Call it once bytes have arrived, so that the round trip is known.
void resume_pacing_if_far(int socket);

}  // namespace ferry
