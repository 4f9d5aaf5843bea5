#include "net/session_keys.hpp"

#include <bit>
#include <memory>

#include "base/codec.hpp"
#include "base/unique_fd.hpp"
#include "net/openssl.hpp"

namespace ferry {
namespace {

constexpr size_t kNonceBytes = 12;
constexpr size_t kTagBytes = SessionKeys::kSealBytes - kNonceBytes;
constexpr size_t kMaxCachedRegions = 4096;

// AES-128-GCM in place, over a nonce, the text and a tag. False if a tag to be checked is wrong.
bool run_cipher(bool encrypts, const Token& key, SessionKeys::Body kind, std::string& sealed) {
  const OpenSsl& openssl = OpenSsl::get();
  auto* nonce = reinterpret_cast<OpenSsl::Byte*>(sealed.data());
  int length = sealed.size() - SessionKeys::kSealBytes, written = 0;
  OpenSsl::Byte *text = nonce + kNonceBytes, *tag = text + length;
  auto associated = static_cast<OpenSsl::Byte>(kind);

  auto free = [&](EVP_CIPHER_CTX* cipher) { openssl.EVP_CIPHER_CTX_free(cipher); };
  std::unique_ptr<EVP_CIPHER_CTX, decltype(free)> owned(openssl.EVP_CIPHER_CTX_new(), free);
  EVP_CIPHER_CTX* cipher = owned.get();
  {
    UniqueFd::ForkLock no_fork;
    openssl.require(cipher && openssl.EVP_CipherInit_ex(cipher, openssl.EVP_aes_128_gcm(), nullptr,
                                                        key.data(), nonce, encrypts),
                    "set up AES-128-GCM");
  }
  auto pass_tag = [&](int command) {
    return openssl.EVP_CIPHER_CTX_ctrl(cipher, command, kTagBytes, tag) > 0;
  };
  return openssl.EVP_CipherUpdate(cipher, nullptr, &written, &associated, 1) &&
         openssl.EVP_CipherUpdate(cipher, text, &written, text, length) &&
         (encrypts || pass_tag(OpenSsl::kEVP_CTRL_AEAD_SET_TAG)) &&
         openssl.EVP_CipherFinal_ex(cipher, tag, &written) > 0 &&
         (!encrypts || pass_tag(OpenSsl::kEVP_CTRL_AEAD_GET_TAG));
}

}  // namespace

Digest hmac(std::string_view key, std::string_view message) {
  const OpenSsl& openssl = OpenSsl::get();
  UniqueFd::ForkLock no_fork;
  Digest digest;
  openssl.require(openssl.HMAC(openssl.EVP_sha256(), key.data(), key.size(),
                               reinterpret_cast<const OpenSsl::Byte*>(message.data()),
                               message.size(), digest.data(), nullptr),
                  "compute HMAC-SHA-256");
  return digest;
}

const SessionKeys::RegionKeys& SessionKeys::keys_for(const Token& region_secret) {
  if (auto found = cache_.find(region_secret); found != cache_.end()) return found->second;
  if (cache_.size() == kMaxCachedRegions) cache_.clear();
  Digest both = hmac(bytes_of(*secret_), std::string("region").append(bytes_of(region_secret)));
  return cache_[region_secret] = std::bit_cast<RegionKeys>(both);
}

Token SessionKeys::token_for(const Token& region_secret) {
  return secret_ ? keys_for(region_secret).token : region_secret;
}

void SessionKeys::seal(const Token& region_secret, Body kind, std::string& body) {
  if (!secret_ || body.empty()) return;
  body.insert(0, bytes_of(random_token()).substr(0, kNonceBytes));
  body.append(kTagBytes, '\0');
  OpenSsl::get().require(run_cipher(true, keys_for(region_secret).cipher_key, kind, body),
                         "encrypt");
}

void SessionKeys::unseal(const Token& region_secret, Body kind, std::string& body) {
  if (!secret_ || body.empty()) return;
  if (body.size() <= kSealBytes ||
      !run_cipher(false, keys_for(region_secret).cipher_key, kind, body)) {
    throw Error(
        Code::kDenied,
        "the peer does not know the ticket's secret, or the traffic was changed on its way");
  }
  body.resize(body.size() - kTagBytes);
  body.erase(0, kNonceBytes);
}

Token SessionKeys::link_secret() const {
  return secret_ ? std::bit_cast<std::array<Token, 2>>(hmac(bytes_of(*secret_), "link"))[0]
                 : Token{};
}

}  // namespace ferry
