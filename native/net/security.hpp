#pragma once

// What an engine demands of its peers, and the terms on which two engines therefore connect.

#include <mutex>
#include <optional>
#include <string>

#include "wire/frames.hpp"

namespace ferry {

class SecurityPolicy {
 public:
  // A key that the user has `given` must be proved on every connection, with a ticket or without.
  SecurityPolicy(Security level, std::optional<std::string> given)
      : level_(level), key_given_(given.has_value()), key_(std::move(given)) {}

  Security level() const { return level_; }
  std::optional<std::string> key() const;
  // Supplies the key for an engine that was given none. Any thread may call it.
  void set_default_key(std::string key);
  // Whether a peer with this credential must prove the key too.
  bool demands_key(Credential credential, bool same_user) const;
  // Whether any peer may do what otherwise takes the key.
  bool admits_anyone() const { return !demands_key(Credential::kNone, false); }

  // The server's decision, as the flags of its challenge. `direct` is true if the connection is
  // known to stay on this host. Throws kDenied, with words for the client, if no terms suit both.
  uint16_t terms_for(const Hello& hello, bool trusted, bool direct) const;

 private:
  const Security level_;
  const bool key_given_;
  mutable std::mutex mutex_;
  std::optional<std::string> key_;
};

// Whether the connection carries users' bytes in the stream on which it began.
bool can_encrypt(const Hello& hello);
// The refusal of a peer whose key is wrong or missing, which says how to share the key.
Error key_refusal(const std::string& cause);

}  // namespace ferry
