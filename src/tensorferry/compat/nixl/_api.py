"""``nixl._api``: the agent, with NIXL's names, arguments and answers."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._engine.log import logger
from tensorferry._errors import FerryError
from tensorferry._native import pick_batch
from tensorferry.compat.nixl import _bindings as nixlBind
from tensorferry.compat.nixl import _descriptors
from tensorferry.compat.nixl._agent import Agent
from tensorferry.compat.nixl._bindings import (
    DEFAULT_COMM_PORT,
    FILE_SEG,
    PLUGINS,
    nixl_thread_sync_t,
    nixlRegDList,
    nixlXferDList,
)
from tensorferry.compat.nixl._descriptors import MEMORY_TYPES, nixl_mem_t
from tensorferry.compat.nixl._exchange import MetadataExchange
from tensorferry.compat.nixl._registry import Metadata, keys_of
from tensorferry.compat.nixl._requests import blocks_of, nixl_prepped_dlist_handle, nixl_xfer_handle

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int

_SPIN_SECONDS = 200e-6
_WRITES = {"READ": False, "WRITE": True}

Names = Sequence[str]


class nixl_agent_config:
    """The progress thread, the number of threads and ``sync_mode`` have no effect."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Names = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, not {sync_mode!r}")
        self.enable_pthread, self.enable_listen = enable_prog_thread, enable_listen_thread
        self.port, self.capture_telemetry = listen_port, capture_telemetry
        self.num_threads, self.backends, self.sync_mode = num_threads, list(backends), sync_mode


class nixl_agent:
    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        if not agent_name:
            raise ValueError("an agent needs a name")
        config = nixl_conf or nixl_agent_config(
            backends=list(PLUGINS) if instantiate_all else ["UCX"]
        )
        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.plugin_list = list(PLUGINS)
        self.nixl_mems = dict(MEMORY_TYPES)
        self.agent = nixlBind.nixlAgent(agent_name, nixlBind.nixlAgentConfig())
        self._listen_port = config.port if config.enable_listen else None
        self._exchange: MetadataExchange | None = None
        self._polled = 0
        asked = os.environ.get("NIXL_TELEMETRY_ENABLE", "").lower() in (
            "1",
            "y",
            "yes",
            "on",
            "true",
        )
        self._agent = Agent(agent_name, timed=config.capture_telemetry or asked)
        for backend in config.backends:
            if backend in PLUGINS:
                self.create_backend(backend)
            else:
                logger.warning("nixl: skipping the back end %s, which tensorferry lacks", backend)

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return list(PLUGINS.get(backend, ()))

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.get_plugin_mem_types(backend) if backend in self.backends else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {}

    get_backend_params = get_plugin_params

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        if backend not in PLUGINS:
            raise nixlBind.nixlNotFoundError(f"{backend!r} is not among {self.plugin_list}")
        if backend in self.backends:
            raise nixlBind.nixlInvalidParamError(f"the agent has the back end {backend} already")
        if backend == "UCX":
            engine = self._agent.start_engine((initParams or {}).get("device_list", ""))
            self._exchange = MetadataExchange(self._agent, engine, self._listen_port)
        self.backends[backend] = len(self.backends) + 1

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return _descriptors.list_from(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> Any:
        return _descriptors.list_from(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: Any) -> bytes:
        return _descriptors.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return _descriptors.deserialize(serialized_descs)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Names = ()
    ) -> Any:
        descs = _required(nixlRegDList, self.get_reg_descs(reg_list, mem_type))
        served = "UCX" in self._backends_for(backends, descs.getType())
        self._agent.register(keys_of(descs), descs._labels, served)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Names = ()) -> None:
        self._agent.deregister(keys_of(_required(nixlRegDList, dereg_list)))

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        """The size, mode and time of each file that a label names, or None if there is none."""
        descs = _required(nixlRegDList, self.get_reg_descs(reg_list, mem_type))
        if backend not in self.backends:
            raise ValueError(f"the agent has no back end {backend!r}, only {list(self.backends)}")
        if "FILE_SEG" not in PLUGINS[backend]:
            raise nixlBind.nixlNotSupportedError(f"the back end {backend} has no files to query")
        return [_status_of(path) for *_, path in descs]

    def get_agent_metadata(self) -> bytes:
        return self._agent.metadata().encode()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Names = ()
    ) -> bytes:
        return self._agent.metadata(keys_of(descs)).encode()

    def add_remote_agent(self, metadata: bytes) -> bytes:
        decoded = Metadata.decode(metadata)
        self._agent.add_peer(decoded)
        return decoded.name.encode()

    def remove_remote_agent(self, agent: str | bytes) -> None:
        self._agent.remove_peer(_text(agent))

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        descs = descs or nixlXferDList(nixl_mem_t.DRAM_SEG)
        try:
            self._agent.side(_text(agent), descs.getType(), descs._rows)
        except nixlBind.nixlNotFoundError:
            return False
        return True

    def make_connection(self, remote_agent: str | bytes, backends: Names = ()) -> None:
        """It only checks the name. The first transfer connects, in the background."""
        self._agent.peer(_text(remote_agent))

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Names = (),
    ) -> nixl_prepped_dlist_handle:
        name = None if _text(agent_name) in ("", "NIXL_INIT_AGENT") else _text(agent_name)
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            if mem_type is None:
                raise ValueError("strided descriptors need a mem_type")
            kind, rows = MEMORY_TYPES[mem_type], _descriptors.rows_of(xfer_list, 5)
        else:
            descs = _required(nixlXferDList, self.get_xfer_descs(xfer_list, mem_type))
            kind, rows = descs.getType(), descs._rows
        return self._prepared(name, kind, rows)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Names = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        local, ours = local_xfer_side._side, local_xfer_side._blocks
        remote, theirs = remote_xfer_side._side, remote_xfer_side._blocks
        if ours is None or theirs is None:
            raise nixlBind.nixlInvalidParamError("the prepared list has been released")
        if local.agent_name is not None or remote.agent_name is None or local.kind is FILE_SEG:
            raise nixlBind.nixlInvalidParamError(
                "a request takes a list of local memory, and then a remote list or one of files"
            )
        writes = _WRITES[operation]
        try:
            batch = pick_batch(writes, ours, local_indices, theirs, remote_indices)
        except (FerryError, TypeError) as error:
            raise nixlBind.nixlInvalidParamError(str(error)) from None
        request = nixl_xfer_handle(local, remote, batch)
        if notif_msg:
            request._notification = _bytes(notif_msg)
        if remote.kind is FILE_SEG:
            request._backend = self._backends_for(backends, local.kind, remote.kind)[0]
        return request

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Names = (),
    ) -> nixl_xfer_handle:
        local, remote = (
            self._prepared(name, _required(nixlXferDList, descs).getType(), descs._rows)
            for name, descs in ((None, local_descs), (_text(remote_agent), remote_descs))
        )
        ours, theirs = np.arange(local_descs.descCount()), np.arange(remote_descs.descCount())
        return self.make_prepped_xfer(operation, local, ours, remote, theirs, notif_msg, backends)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        state = self._agent.post(handle, _bytes(notif_msg) if notif_msg else None)
        if state == "PROC":
            self._polled = id(handle)
        return state

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        # A program that asks about one request in a loop would starve the threads that move it.
        is_spinning, self._polled = self._polled == id(handle), id(handle)
        return handle._state(_SPIN_SECONDS if is_spinning else 0)

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        if not self._agent.timed:
            raise nixlBind.nixlNoTelemetryError("the agent was made without capture_telemetry")
        return handle._telemetry()

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return handle._backend

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        self._agent.notify(_text(remote_agent_name), _bytes(notif_msg))

    def get_new_notifs(self, backends: Names = ()) -> dict[str, list[bytes]]:
        return self._add_notifications({})

    def update_notifs(self, backends: Names = ()) -> dict[str, list[bytes]]:
        return self._add_notifications(self.notifs)

    def check_remote_xfer_done(
        self,
        remote_agent_name: str | bytes,
        lookup_tag: bytes,
        backends: Names = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        queue = self.update_notifs().get(_text(remote_agent_name), [])
        for payload in queue:
            if payload.startswith(lookup_tag) if tag_is_prefix else lookup_tag in payload:
                queue.remove(payload)
                return True
        return False

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._exchange_with(ip_addr).send(ip_addr, port, self.get_agent_metadata())

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Names = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        self._exchange_with(ip_addr).send(ip_addr, port, self.get_partial_agent_metadata(descs))

    def fetch_remote_metadata(
        self, remote_agent: str, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        """As in NIXL, it adds whichever agent listens there, whatever its name."""
        self._exchange_with(ip_addr).fetch(ip_addr, port)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self._exchange_with(ip_addr).invalidate(ip_addr, port)

    def _exchange_with(self, ip_addr: str) -> MetadataExchange:
        if not ip_addr:
            raise nixlBind.nixlInvalidParamError(
                "tensorferry has no central store of metadata: give the ip_addr of a listener"
            )
        if self._exchange is None:
            raise nixlBind.nixlInvalidParamError('exchanging metadata takes the back end "UCX"')
        return self._exchange

    def _add_notifications(self, by_name: dict[str, list[bytes]]) -> dict[str, list[bytes]]:
        for name, payload in self._agent.take_notifications():
            by_name.setdefault(name, []).append(payload)
        return by_name

    def _backends_for(self, chosen: Names, *kinds: nixl_mem_t) -> list[str]:
        names = [
            name
            for name in chosen or self.backends
            if self.backends[name] and all(kind.name in PLUGINS[name] for kind in kinds)
        ]
        if not names:
            wanted = " and ".join(kind.name for kind in kinds)
            raise nixlBind.nixlNotFoundError(f"no back end of the agent takes {wanted}")
        return names

    def _prepared(
        self, name: str | None, kind: nixl_mem_t, rows: NDArray[np.int64]
    ) -> nixl_prepped_dlist_handle:
        blocks, spanned = blocks_of(rows)
        return nixl_prepped_dlist_handle(self._agent.side(name, kind, spanned), blocks)


def _required(kind: type, descs: Any) -> Any:
    if not isinstance(descs, kind):
        raise TypeError(f"expected a well-formed {kind.__name__}, not {type(descs).__name__}")
    return descs


def _status_of(path: bytes) -> dict[str, str] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return {
        "size": str(status.st_size),
        "mode": str(status.st_mode),
        "mtime": str(int(status.st_mtime)),
    }


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def _bytes(payload: str | bytes) -> bytes:
    return payload.encode() if isinstance(payload, str) else bytes(memoryview(payload))
