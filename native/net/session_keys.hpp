#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/secrets.hpp"

namespace ferry {

// HMAC-SHA-256.
Digest hmac(std::string_view key, std::string_view message);

// What the two ends of one connection derive from its handshake. A connection carries the requests
// of many tickets, and whoever holds one of them may be listening or in the middle. So a region's
// secret never travels: each end shows it through keys that are good for this connection alone.
class SessionKeys {
 public:
  enum class Body : uint8_t { kRequest, kReply };
  // Sealing adds a nonce and a tag.
  static constexpr size_t kSealBytes = 12 + 16;

  // For a local peer of the same user, to which secrets and bodies go as they are.
  SessionKeys() = default;
  explicit SessionKeys(const Digest& secret) : secret_(secret) {}

  // Stands for a region's secret in a request.
  Token token_for(const Token& region_secret);
  // Encrypts a body that may hold secrets, and shows that its sender knows the region's secret.
  // An empty body stays empty.
  void seal(const Token& region_secret, Body kind, std::string& body);
  // Throws kDenied if the body was changed, or sealed with another secret.
  void unseal(const Token& region_secret, Body kind, std::string& body);
  // The secret with which further connections show that they come from the same client.
  Token link_secret() const;

 private:
  struct RegionKeys {
    Token token;
    Token cipher_key;
  };

  const RegionKeys& keys_for(const Token& region_secret);

  std::optional<Digest> secret_;
  std::map<Token, RegionKeys> cache_;
};

}  // namespace ferry
