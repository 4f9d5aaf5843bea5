#pragma once

#include "net/stream.hpp"

namespace ferry {

// TLS 1.3 with a pre-shared key and an ephemeral key exchange, over the stream that it takes over.
std::unique_ptr<EncryptedStream> make_tls_stream(const Stream& base, Role role, const Digest& key);

}  // namespace ferry
