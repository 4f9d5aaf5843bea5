"""Entries that last for as long as their lease is renewed, in etcd or in an embedded server.

Both take the requests of etcd's v3 API in their JSON form: etcd over HTTP, and the embedded server
over channels.
"""

from tensorferry._directory.client import Directory, Entry
from tensorferry._directory.embedded import EmbeddedDirectory
from tensorferry._directory.etcd import EtcdDirectory, Login, Tls

__all__ = ["Directory", "EmbeddedDirectory", "Entry", "EtcdDirectory", "Login", "Tls"]
