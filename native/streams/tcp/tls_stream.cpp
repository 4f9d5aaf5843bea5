#include "streams/tcp/tls_stream.hpp"

#include <cstring>

#include "net/openssl.hpp"

namespace ferry {
namespace {

constexpr size_t kRecordBytes = 16 * KiB;
// Records go to and from the socket in batches, which spares system calls and stays in the cache.
constexpr size_t kBatchBytes = 256 * KiB;
// Shorter runs share a record.
constexpr size_t kMinOwnRecordBytes = 4 * KiB;
// RFC 8446 allows one AES-GCM key 2^24.5 records, and OpenSSL does not count them.
constexpr uint64_t kRecordsPerKey = 1 << 20;

constexpr const char* kCipherSuite = "TLS_AES_128_GCM_SHA256";
constexpr OpenSsl::Byte kCipherSuiteId[] = {0x13, 0x01};
constexpr std::string_view kIdentity = "tensorferry";
constexpr std::string_view kExporterLabel = "EXPORTER-tensorferry";

// Bytes that are taken from the front. It holds no memory while it is idle.
class ByteQueue {
 public:
  bool empty() const { return begin_ == end_; }
  std::span<std::byte> front() { return {bytes_.get() + begin_, end_ - begin_}; }
  void pop(size_t nbytes) {
    if ((begin_ += nbytes) == end_) begin_ = end_ = 0;
  }
  // Room for `nbytes` at the back, of which `push` then keeps some.
  std::byte* room(size_t nbytes) {
    if (end_ + nbytes > capacity_) {
      capacity_ = std::max(end_ + nbytes, 2 * capacity_);
      auto larger = std::make_unique_for_overwrite<std::byte[]>(capacity_);
      std::copy_n(bytes_.get(), end_, larger.get());
      bytes_ = std::move(larger);
    }
    return bytes_.get() + end_;
  }
  void push(size_t nbytes) { end_ += nbytes; }
  void append(const void* bytes, size_t nbytes) {
    if (nbytes > 0) std::memcpy(room(nbytes), bytes, nbytes);
    push(nbytes);
  }
  void release_if_empty() {
    if (empty()) *this = {};
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  size_t capacity_ = 0, begin_ = 0, end_ = 0;
};

// OpenSSL sees only two queues of ciphertext, so it makes no system call and never has to wait to
// write. It gives out a record's bytes only once it has checked them.
class TlsStream final : public EncryptedStream {
 public:
  TlsStream(const Stream& base, Role role, const Digest& key);

  void take_over(Handover handover) override;
  std::optional<Digest> negotiate() override;

  size_t send(std::span<const iovec> runs) override;
  size_t receive(std::span<const iovec> runs, bool raw) override;
  size_t send_hint() override { return kBatchBytes; }
  bool drain() override;
  uint64_t undelivered() override { return outgoing_.front().size() + base_->undelivered(); }
  std::optional<uint32_t> prepare_to_sleep(Wants wants) override;
  void tidy() override;

 private:
  struct Shared {
    Shared();

    SSL_CTX* context;
    BIO_METHOD* queues;
  };
  struct Free {
    void operator()(SSL* ssl) const {
      UniqueFd::ForkLock no_fork;
      OpenSsl::get().SSL_free(ssl);
    }
  };

  static TlsStream& of(BIO* bio) {
    return *static_cast<TlsStream*>(OpenSsl::get().BIO_get_data(bio));
  }
  static int read_ciphertext(BIO* bio, char* to, size_t room, size_t* moved);
  static int write_ciphertext(BIO* bio, const char* from, size_t nbytes, size_t* moved);
  static int offer_key(SSL* ssl, SSL_SESSION** session);

  bool has_input() const;
  // Takes what the socket has, and says whether it had anything.
  bool refill();
  void encrypt(const void* from, size_t nbytes);
  // Returns 0 if no whole record has arrived, or if one was bad, which sets `failure_`.
  size_t decrypt(void* to, size_t room);
  // After a call that did not succeed: whether it only lacks input. If not, this sets `failure_`.
  bool awaits_input(int result);

  const OpenSsl& openssl_ = OpenSsl::get();
  const Digest key_;
  std::unique_ptr<Stream> base_;
  ByteQueue outgoing_, incoming_;
  ByteQueue gathered_;   // Short runs that will share a record.
  ByteQueue decrypted_;  // Bytes on their way to raw addresses.
  std::unique_ptr<SSL, Free> ssl_;
  bool negotiated_ = false;
  bool used_ = false;  // Since the last `tidy`.
  uint64_t records_under_key_ = 0;
  Status failure_;
};

TlsStream::Shared::Shared() {
  const OpenSsl& openssl = OpenSsl::get();
  context = openssl.SSL_CTX_new(openssl.TLS_method());
  queues = openssl.BIO_meth_new(OpenSsl::kBIO_TYPE_SOURCE_SINK, "tensorferry");
  auto pin_version = [&](int command) {
    return openssl.SSL_CTX_ctrl(context, command, OpenSsl::kTLS1_3_VERSION, nullptr);
  };
  openssl.require(context && queues && pin_version(OpenSsl::kSSL_CTRL_SET_MIN_PROTO_VERSION) &&
                      pin_version(OpenSsl::kSSL_CTRL_SET_MAX_PROTO_VERSION) &&
                      openssl.SSL_CTX_set_ciphersuites(context, kCipherSuite) &&
                      openssl.SSL_CTX_set_num_tickets(context, 0),
                  "set up TLS 1.3");
  openssl.SSL_CTX_set_psk_use_session_callback(
      context, [](SSL* ssl, const EVP_MD*, const OpenSsl::Byte** identity, size_t* length,
                  SSL_SESSION** session) {
        *identity = reinterpret_cast<const OpenSsl::Byte*>(kIdentity.data());
        *length = kIdentity.size();
        return offer_key(ssl, session);
      });
  openssl.SSL_CTX_set_psk_find_session_callback(
      context, [](SSL* ssl, const OpenSsl::Byte*, size_t, SSL_SESSION** session) {
        return offer_key(ssl, session);
      });
  openssl.BIO_meth_set_read_ex(queues, read_ciphertext);
  openssl.BIO_meth_set_write_ex(queues, write_ciphertext);
  openssl.BIO_meth_set_ctrl(queues, [](BIO*, int command, long, void*) -> long {
    return command == OpenSsl::kBIO_CTRL_FLUSH;
  });
}

int TlsStream::read_ciphertext(BIO* bio, char* to, size_t room, size_t* moved) {
  TlsStream& stream = of(bio);
  *moved = std::min(room, stream.incoming_.front().size());
  if (*moved == 0) {
    stream.openssl_.BIO_set_flags(bio, OpenSsl::kBIO_FLAGS_READ | OpenSsl::kBIO_FLAGS_SHOULD_RETRY);
    return 0;
  }
  std::memcpy(to, stream.incoming_.front().data(), *moved);
  stream.incoming_.pop(*moved);
  return 1;
}

int TlsStream::write_ciphertext(BIO* bio, const char* from, size_t nbytes, size_t* moved) {
  *moved = nbytes;
  return attempt([&] { of(bio).outgoing_.append(from, nbytes); }).ok();
}

int TlsStream::offer_key(SSL* ssl, SSL_SESSION** session) {
  const OpenSsl& openssl = OpenSsl::get();
  const Digest& key = of(openssl.SSL_get_rbio(ssl)).key_;
  const SSL_CIPHER* cipher = openssl.SSL_CIPHER_find(ssl, kCipherSuiteId);
  SSL_SESSION* made = openssl.SSL_SESSION_new();
  bool whole = cipher && made &&
               openssl.SSL_SESSION_set1_master_key(made, key.data(), key.size()) &&
               openssl.SSL_SESSION_set_cipher(made, cipher) &&
               openssl.SSL_SESSION_set_protocol_version(made, OpenSsl::kTLS1_3_VERSION);
  if (!whole) openssl.SSL_SESSION_free(std::exchange(made, nullptr));
  *session = made;
  return whole;
}

TlsStream::TlsStream(const Stream& base, Role role, const Digest& key)
    : EncryptedStream(base), key_(key) {
  UniqueFd::ForkLock no_fork;
  static const Shared shared;
  ssl_.reset(openssl_.SSL_new(shared.context));
  BIO* bio = ssl_ ? openssl_.BIO_new(shared.queues) : nullptr;
  openssl_.require(bio, "set up a connection");
  openssl_.BIO_set_data(bio, this);
  openssl_.BIO_set_init(bio, 1);
  openssl_.SSL_set_bio(ssl_.get(), bio, bio);
  if (role == Role::kServer) {
    openssl_.SSL_set_accept_state(ssl_.get());
  } else {
    // No authority is trusted, so a server that shows a certificate in place of the key fails.
    openssl_.SSL_set_verify(ssl_.get(), OpenSsl::kSSL_VERIFY_PEER, nullptr);
    openssl_.SSL_set_connect_state(ssl_.get());
  }
}

void TlsStream::take_over(Handover handover) {
  base_ = std::move(handover.stream);
  outgoing_.append(handover.unsent.data(), handover.unsent.size());
  incoming_.append(handover.unread.data(), handover.unread.size());
}

std::optional<Digest> TlsStream::negotiate() {
  if (incoming_.empty()) refill();
  UniqueFd::ForkLock no_fork;
  openssl_.ERR_clear_error();
  if (int result = openssl_.SSL_do_handshake(ssl_.get()); result != 1) {
    if (awaits_input(result)) return std::nullopt;
    throw Error(failure_);
  }
  if (!openssl_.SSL_session_reused(ssl_.get()))
    throw Error(Code::kDenied, "the peer set up TLS without the agreed key");
  Digest secret;
  openssl_.require(openssl_.SSL_export_keying_material(ssl_.get(), secret.data(), secret.size(),
                                                       kExporterLabel.data(), kExporterLabel.size(),
                                                       nullptr, 0, 0) == 1,
                   "export a secret");
  negotiated_ = true;
  return secret;
}

bool TlsStream::awaits_input(int result) {
  if (openssl_.SSL_get_error(ssl_.get(), result) == OpenSsl::kSSL_ERROR_WANT_READ) return true;
  failure_ = {Code::kPeerLost,
              "the encrypted traffic was changed or damaged on its way: " + openssl_.take_error()};
  return false;
}

bool TlsStream::drain() {
  while (!outgoing_.empty()) {
    iovec run{outgoing_.front().data(), outgoing_.front().size()};
    size_t moved = base_->send({&run, 1});
    if (moved == 0) return false;
    outgoing_.pop(moved);
  }
  return true;
}

void TlsStream::encrypt(const void* from, size_t nbytes) {
  if (nbytes == 0) return;
  if ((records_under_key_ += (nbytes + kRecordBytes - 1) / kRecordBytes) > kRecordsPerKey) {
    records_under_key_ = 0;
    openssl_.require(openssl_.SSL_key_update(ssl_.get(), OpenSsl::kSSL_KEY_UPDATE_NOT_REQUESTED),
                     "change keys");
  }
  size_t written = 0;
  openssl_.require(openssl_.SSL_write_ex(ssl_.get(), from, nbytes, &written), "encrypt");
}

size_t TlsStream::send(std::span<const iovec> runs) {
  require(failure_);
  if (!drain()) return 0;
  used_ = true;
  auto encrypt_gathered = [this] {
    std::span<std::byte> bytes = gathered_.front();
    encrypt(bytes.data(), bytes.size());
    gathered_.pop(bytes.size());
  };
  size_t taken = 0;
  for (const iovec& run : runs) {
    size_t length = std::min(run.iov_len, kBatchBytes - taken);
    taken += length;
    if (length < kMinOwnRecordBytes) {
      gathered_.append(run.iov_base, length);
    } else {
      encrypt_gathered();
      encrypt(run.iov_base, length);
    }
  }
  encrypt_gathered();
  drain();
  return taken;
}

bool TlsStream::has_input() const {
  return !incoming_.empty() || !decrypted_.empty() || openssl_.SSL_pending(ssl_.get()) > 0;
}

bool TlsStream::refill() {
  iovec room{incoming_.room(kBatchBytes), kBatchBytes};
  size_t moved = base_->receive({&room, 1}, false);
  incoming_.push(moved);
  used_ |= moved > 0;
  return moved > 0;
}

size_t TlsStream::decrypt(void* to, size_t room) {
  size_t moved = 0;
  if (failure_.ok() && !openssl_.SSL_read_ex(ssl_.get(), to, room, &moved)) awaits_input(0);
  return moved;
}

size_t TlsStream::receive(std::span<const iovec> runs, bool raw) {
  require(failure_);
  if (!has_input() && !refill()) return 0;
  // An error that other code has left on this thread would be taken for ours.
  openssl_.ERR_clear_error();
  size_t moved = 0;
  if (raw || !decrypted_.empty()) {
    if (decrypted_.empty()) decrypted_.push(decrypt(decrypted_.room(kRecordBytes), kRecordBytes));
    moved = copy_runs(runs, kOutOfBuffer, decrypted_.front(), raw);
    if (moved != kUnmapped) decrypted_.pop(moved);
  } else {
    for (const iovec& run : runs) {
      size_t filled = 0;
      for (size_t step = 1; step > 0 && filled < run.iov_len && has_input(); filled += step)
        step = decrypt(static_cast<std::byte*>(run.iov_base) + filled, run.iov_len - filled);
      moved += filled;
      if (filled < run.iov_len) break;
    }
  }
  // The good records before a bad one are received first.
  if (moved == 0) require(failure_);
  return moved;
}

std::optional<uint32_t> TlsStream::prepare_to_sleep(Wants wants) {
  if (!negotiated_) return base_->prepare_to_sleep({.input = true, .output = !outgoing_.empty()});
  if (wants.input && (has_input() || !failure_.ok())) return std::nullopt;
  return base_->prepare_to_sleep(wants);
}

void TlsStream::tidy() {
  if (std::exchange(used_, false)) return;
  for (ByteQueue* queue : {&outgoing_, &incoming_, &gathered_, &decrypted_})
    queue->release_if_empty();
}

}  // namespace

std::unique_ptr<EncryptedStream> make_tls_stream(const Stream& base, Role role, const Digest& key) {
  return std::make_unique<TlsStream>(base, role, key);
}

}  // namespace ferry
