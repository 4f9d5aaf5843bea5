// The least that moves bytes through TLS 1.3: blocking calls, with tensorferry's cipher.

#include <openssl/ssl.h>
#include <string.h>

enum { kKeyBytes = 32 };
static unsigned char shared_key[kKeyBytes];

static unsigned server_key(SSL* ssl, const char* identity, unsigned char* key, unsigned room) {
  memcpy(key, shared_key, kKeyBytes);
  return kKeyBytes;
}

static unsigned client_key(SSL* ssl, const char* hint, char* identity, unsigned identity_room,
                           unsigned char* key, unsigned room) {
  strcpy(identity, "loop");
  return server_key(ssl, identity, key, room);
}

const char* loop_version(void) { return OpenSSL_version(OPENSSL_VERSION_STRING); }

// Null if the handshake fails.
SSL* loop_secure(int socket, int accepts, const unsigned char* key) {
  memcpy(shared_key, key, kKeyBytes);
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_psk_server_callback(context, server_key);
  SSL_CTX_set_psk_client_callback(context, client_key);
  // Without it, each record takes two reads.
  SSL_CTX_set_read_ahead(context, 1);
  SSL* ssl = SSL_new(context);
  SSL_set_fd(ssl, socket);
  return (accepts ? SSL_accept(ssl) : SSL_connect(ssl)) == 1 ? ssl : NULL;
}

static int read_whole(SSL* ssl, void* to, size_t nbytes) {
  for (size_t done = 0, step; done < nbytes; done += step) {
    if (!SSL_read_ex(ssl, (char*)to + done, nbytes - done, &step)) return 0;
  }
  return 1;
}

// Answers each offset and length with those bytes, until the connection ends.
void loop_serve(SSL* ssl, const char* memory) {
  size_t range[2], written;
  while (read_whole(ssl, range, sizeof range)) {
    if (!SSL_write_ex(ssl, memory + range[0], range[1], &written)) return;
  }
}

int loop_read(SSL* ssl, char* memory, size_t offset, size_t nbytes) {
  size_t range[2] = {offset, nbytes}, written;
  return SSL_write_ex(ssl, range, sizeof range, &written) &&
         read_whole(ssl, memory + offset, nbytes);
}
