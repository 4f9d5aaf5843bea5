"""Entries that last for as long as their lease is renewed, in etcd or in an embedded server.

Both speak the JSON form of etcd's v3 API, so there is one client.
"""

from tensorferry._directory.client import Directory, Entry
from tensorferry._directory.embedded import EmbeddedDirectory

__all__ = ["Directory", "EmbeddedDirectory", "Entry"]
