#include "net/security.hpp"

#include "net/transports.hpp"

namespace ferry {

static Error unequal_levels(Security client, Security server) {
  constexpr const char* kNames[] = {"none", "authenticate", "encrypt"};
  return {Code::kDenied,
          std::string("the end that connects has security=\"") + kNames[static_cast<int>(client)] +
              "\" and the end that listens has security=\"" + kNames[static_cast<int>(server)] +
              "\": give both the same security= or TENSORFERRY_SECURITY"};
}

Error key_refusal(const std::string& cause) {
  return {Code::kDenied,
          cause +
              ": run `tensorferry key` on one host, and give what it prints to both ends, as "
              "TENSORFERRY_KEY or key="};
}

bool can_encrypt(const Hello& hello) {
  const StreamType* upgrade = stream_type_with(hello.upgrade - 1);
  return (!upgrade || upgrade->keeps_base()) && hello.purpose != Purpose::kInquiry;
}

std::optional<std::string> SecurityPolicy::key() const {
  std::lock_guard lock(mutex_);
  return key_;
}

void SecurityPolicy::set_default_key(std::string key) {
  std::lock_guard lock(mutex_);
  if (!key_given_) key_ = std::move(key);
}

bool SecurityPolicy::demands_key(Credential credential, bool same_user) const {
  // The first connection of the link has proved whatever was demanded.
  if (credential == Credential::kLink) return false;
  return key_given_ || (credential == Credential::kNone && level_ != Security::kNone && !same_user);
}

uint16_t SecurityPolicy::terms_for(const Hello& hello, bool trusted, bool direct) const {
  auto [laxer, stricter] = std::minmax(hello.security, level_);
  bool keyed = hello.flags & Hello::kDemandsKey || demands_key(hello.credential, trusted);
  bool encrypted = stricter == Security::kEncrypt && !direct && can_encrypt(hello);
  if (encrypted && laxer != stricter) throw unequal_levels(hello.security, level_);
  if (bool client_has_key = hello.flags & Hello::kHasKey; keyed && !(client_has_key && key())) {
    if (laxer == Security::kNone && laxer != stricter) throw unequal_levels(hello.security, level_);
    throw key_refusal(client_has_key ? "the end that listens has no key"
                                     : "the end that connects has no key");
  }
  return (trusted ? Challenge::kTrusted : 0) | (keyed ? Challenge::kKeyed : 0) |
         (encrypted ? Challenge::kEncrypted : 0);
}

}  // namespace ferry
