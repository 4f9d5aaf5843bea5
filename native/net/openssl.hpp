#pragma once

// The calls that we make into the system's OpenSSL 3. Loading it at run time leaves its security
// fixes to the system. tests/security/test_openssl.py checks this file against OpenSSL's headers.

#include <cstddef>

#include "device/vendor_library.hpp"

using BIO = struct bio_st;
using BIO_METHOD = struct bio_method_st;
using ENGINE = struct engine_st;
using EVP_CIPHER = struct evp_cipher_st;
using EVP_CIPHER_CTX = struct evp_cipher_ctx_st;
using EVP_MD = struct evp_md_st;
using OPENSSL_INIT_SETTINGS = struct ossl_init_settings_st;
using SSL = struct ssl_st;
using SSL_CIPHER = struct ssl_cipher_st;
using SSL_CTX = struct ssl_ctx_st;
using SSL_METHOD = struct ssl_method_st;
using SSL_SESSION = struct ssl_session_st;
using X509_STORE_CTX = struct x509_store_ctx_st;

namespace ferry {

// OpenSSL takes global locks as it sets up a digest, a cipher or a connection. Hold a
// `UniqueFd::ForkLock` across such calls, or a forked child could inherit a lock that is held.
class OpenSsl {
  const VendorLibrary library_;

 public:
  using Byte = unsigned char;

  static constexpr int kBIO_CTRL_FLUSH = 11;
  static constexpr int kBIO_FLAGS_READ = 1;
  static constexpr int kBIO_FLAGS_SHOULD_RETRY = 8;
  static constexpr int kBIO_TYPE_SOURCE_SINK = 0x400;
  static constexpr int kEVP_CTRL_AEAD_GET_TAG = 0x10;
  static constexpr int kEVP_CTRL_AEAD_SET_TAG = 0x11;
  static constexpr int kOPENSSL_INIT_NO_ATEXIT = 0x80000;
  static constexpr int kSSL_CTRL_SET_MAX_PROTO_VERSION = 124;
  static constexpr int kSSL_CTRL_SET_MIN_PROTO_VERSION = 123;
  static constexpr int kSSL_ERROR_WANT_READ = 2;
  static constexpr int kSSL_KEY_UPDATE_NOT_REQUESTED = 0;
  static constexpr int kSSL_VERIFY_PEER = 1;
  static constexpr int kTLS1_3_VERSION = 0x304;

  // Loads the library on the first call. Throws kUnavailable if it is missing.
  static const OpenSsl& get();

  // Takes the cause of the last failure off this thread's queue of errors.
  std::string take_error() const;
  // Throws kUnavailable unless `succeeded`.
  void require(bool succeeded, const char* what) const;

#define FERRY_CALL(name, ...) \
  const VendorCall<__VA_ARGS__> name { library_, #name }
  FERRY_CALL(OPENSSL_init_ssl, int(uint64_t, const OPENSSL_INIT_SETTINGS*));
  FERRY_CALL(OpenSSL_version, const char*(int));
  FERRY_CALL(ERR_clear_error, void());
  FERRY_CALL(ERR_get_error, unsigned long());
  FERRY_CALL(ERR_reason_error_string, const char*(unsigned long));

  FERRY_CALL(EVP_sha256, const EVP_MD*());
  FERRY_CALL(HMAC, Byte*(const EVP_MD*, const void*, int, const Byte*, size_t, Byte*, unsigned*));
  FERRY_CALL(EVP_aes_128_gcm, const EVP_CIPHER*());
  FERRY_CALL(EVP_CIPHER_CTX_new, EVP_CIPHER_CTX*());
  FERRY_CALL(EVP_CIPHER_CTX_free, void(EVP_CIPHER_CTX*));
  FERRY_CALL(EVP_CIPHER_CTX_ctrl, int(EVP_CIPHER_CTX*, int, int, void*));
  FERRY_CALL(EVP_CipherInit_ex,
             int(EVP_CIPHER_CTX*, const EVP_CIPHER*, ENGINE*, const Byte*, const Byte*, int));
  FERRY_CALL(EVP_CipherUpdate, int(EVP_CIPHER_CTX*, Byte*, int*, const Byte*, int));
  FERRY_CALL(EVP_CipherFinal_ex, int(EVP_CIPHER_CTX*, Byte*, int*));

  FERRY_CALL(BIO_meth_new, BIO_METHOD*(int, const char*));
  FERRY_CALL(BIO_meth_set_read_ex, int(BIO_METHOD*, int (*)(BIO*, char*, size_t, size_t*)));
  FERRY_CALL(BIO_meth_set_write_ex, int(BIO_METHOD*, int (*)(BIO*, const char*, size_t, size_t*)));
  FERRY_CALL(BIO_meth_set_ctrl, int(BIO_METHOD*, long (*)(BIO*, int, long, void*)));
  FERRY_CALL(BIO_new, BIO*(const BIO_METHOD*));
  FERRY_CALL(BIO_set_data, void(BIO*, void*));
  FERRY_CALL(BIO_get_data, void*(BIO*));
  FERRY_CALL(BIO_set_init, void(BIO*, int));
  FERRY_CALL(BIO_set_flags, void(BIO*, int));

  FERRY_CALL(TLS_method, const SSL_METHOD*());
  FERRY_CALL(SSL_CTX_new, SSL_CTX*(const SSL_METHOD*));
  FERRY_CALL(SSL_CTX_ctrl, long(SSL_CTX*, int, long, void*));
  FERRY_CALL(SSL_CTX_set_ciphersuites, int(SSL_CTX*, const char*));
  FERRY_CALL(SSL_CTX_set_num_tickets, int(SSL_CTX*, size_t));
  FERRY_CALL(SSL_CTX_set_psk_use_session_callback,
             void(SSL_CTX*, int (*)(SSL*, const EVP_MD*, const Byte**, size_t*, SSL_SESSION**)));
  FERRY_CALL(SSL_CTX_set_psk_find_session_callback,
             void(SSL_CTX*, int (*)(SSL*, const Byte*, size_t, SSL_SESSION**)));
  FERRY_CALL(SSL_CIPHER_find, const SSL_CIPHER*(SSL*, const Byte*));
  FERRY_CALL(SSL_SESSION_new, SSL_SESSION*());
  FERRY_CALL(SSL_SESSION_free, void(SSL_SESSION*));
  FERRY_CALL(SSL_SESSION_set1_master_key, int(SSL_SESSION*, const Byte*, size_t));
  FERRY_CALL(SSL_SESSION_set_cipher, int(SSL_SESSION*, const SSL_CIPHER*));
  FERRY_CALL(SSL_SESSION_set_protocol_version, int(SSL_SESSION*, int));
  FERRY_CALL(SSL_new, SSL*(SSL_CTX*));
  FERRY_CALL(SSL_free, void(SSL*));
  FERRY_CALL(SSL_set_bio, void(SSL*, BIO*, BIO*));
  FERRY_CALL(SSL_get_rbio, BIO*(const SSL*));
  FERRY_CALL(SSL_set_verify, void(SSL*, int, int (*)(int, X509_STORE_CTX*)));
  FERRY_CALL(SSL_set_connect_state, void(SSL*));
  FERRY_CALL(SSL_set_accept_state, void(SSL*));
  FERRY_CALL(SSL_do_handshake, int(SSL*));
  FERRY_CALL(SSL_session_reused, int(const SSL*));
  FERRY_CALL(SSL_export_keying_material,
             int(SSL*, Byte*, size_t, const char*, size_t, const Byte*, size_t, int));
  FERRY_CALL(SSL_key_update, int(SSL*, int));
  FERRY_CALL(SSL_read_ex, int(SSL*, void*, size_t, size_t*));
  FERRY_CALL(SSL_write_ex, int(SSL*, const void*, size_t, size_t*));
  FERRY_CALL(SSL_pending, int(const SSL*));
  FERRY_CALL(SSL_get_error, int(const SSL*, int));
#undef FERRY_CALL

 private:
  OpenSsl();
};

}  // namespace ferry
