"""The handshake and the session keys of docs/internals/protocol.md, written from that page."""

import hmac
import os
import socket
import struct

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

PREAMBLE = b"TFRY" + struct.pack("<I", 4)
# A hello and a challenge are counted with their preambles.
HELLO_BYTES, CHALLENGE_BYTES, PROOF_BYTES, WELCOME_BYTES = 96, 32, 352, 96
CAPABILITIES = struct.pack("<I28x", 0b11111)

NONE, AUTHENTICATE, ENCRYPT = range(3)
NO_CREDENTIAL, TICKET, LINK = range(3)
HAS_KEY, DEMANDS_KEY, SAME_USER = 1, 2, 4
KEYED, ENCRYPTED, TRUSTED = 1, 2, 4
REQUEST_BODY, REPLY_BODY = b"\0", b"\1"


def hello(
    owner=b"", *, purpose=0, flags=0, security=ENCRYPT, credential=0, id=b"", ends=b"", upgrade=0
):
    fields = (owner, b"", 1, 1, id, purpose, flags, upgrade, security, credential, ends)
    return PREAMBLE + struct.pack("<16s16sQQ8sIIHBB20s", *fields)


def challenge(terms=0, code=0, cause=b""):
    return PREAMBLE + struct.pack("<16xHHI", code, terms, len(cause)) + cause


def terms_of(challenge):
    return struct.unpack_from("<H", challenge, 26)[0]


def proof(mac=b""):
    return struct.pack("<32s288s", mac, b"127.0.0.1:1") + CAPABILITIES


def welcome(owner, mac=b""):
    return struct.pack("<8xQ16s32s32s", 1, owner, CAPABILITIES, mac)


def ends_of(client):
    """What shows an owner that this IPv4 socket does not leave the host."""
    (ip, own_port), (_, other_port) = client.getsockname(), client.getpeername()
    return bytes(10) + b"\xff\xff" + socket.inet_aton(ip) + struct.pack("<HH", own_port, other_port)


def receive(peer, nbytes):
    """That many bytes, or fewer if the other end closes."""
    heard = b""
    while len(heard) < nbytes and (more := peer.recv(nbytes - len(heard))):
        heard += more
    return heard


class Keys:
    """What both ends of a connection in the clear derive from its hello and its challenge."""

    def __init__(self, transcript, secret=bytes(16), key=b""):
        self._root = hmac.digest(transcript, secret + key, "sha256")
        self._session = hmac.digest(self._root, b"session", "sha256")

    def mac(self, role, unsigned):
        return hmac.digest(self._root, role + unsigned, "sha256")

    def token(self, secret):
        return self._of_region(secret)[:16]

    def seal(self, secret, kind, body):
        nonce = os.urandom(12)
        return body and nonce + AESGCM(self._of_region(secret)[16:]).encrypt(nonce, body, kind)

    def unseal(self, secret, kind, body):
        return AESGCM(self._of_region(secret)[16:]).decrypt(body[:12], body[12:], kind)

    def _of_region(self, secret):
        return hmac.digest(self._session, b"region" + secret, "sha256")


def greet(client, *, ticket=None, key=b"", purpose=0, upgrade=0):
    """Shake hands over loopback with a ticket, the key or both, and return the keys."""
    fields = {"purpose": purpose, "upgrade": upgrade, "flags": DEMANDS_KEY | HAS_KEY if key else 0}
    if ticket:
        fields |= {"owner": ticket._owner, "credential": TICKET, "id": ticket._credential[:8]}
    client.sendall(said := hello(**fields, ends=ends_of(client)))
    transcript = said + receive(client, CHALLENGE_BYTES)
    keys = Keys(transcript, ticket._secret if ticket else bytes(16), key)
    client.sendall(proof(keys.mac(b"client", proof())))
    heard = receive(client, WELCOME_BYTES)
    assert heard[-32:] == keys.mac(b"owner", heard[:-32] + bytes(32)), "the owner has refused"
    return keys
