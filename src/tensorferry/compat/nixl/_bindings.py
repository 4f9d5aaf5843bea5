"""The names of ``nixl._bindings`` that clients import."""

import dataclasses
import enum

from tensorferry.compat.nixl._descriptors import nixl_mem_t, nixlRegDList, nixlXferDList
from tensorferry.compat.nixl._errors import (
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)

__all__ = [
    "BLK_SEG",
    "DEFAULT_COMM_PORT",
    "DRAM_SEG",
    "FILE_SEG",
    "NIXL_INIT_AGENT",
    "NIXL_THREAD_SYNC_DEFAULT",
    "NIXL_THREAD_SYNC_NONE",
    "NIXL_THREAD_SYNC_RW",
    "NIXL_THREAD_SYNC_STRICT",
    "OBJ_SEG",
    "VRAM_SEG",
    "nixlAgent",
    "nixlAgentConfig",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_mem_t",
    "nixl_thread_sync_t",
]

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""
DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t

PLUGINS = {
    "GDS": ["DRAM_SEG", "VRAM_SEG", "FILE_SEG"],
    "GDS_MT": ["DRAM_SEG", "VRAM_SEG", "FILE_SEG"],
    "POSIX": ["FILE_SEG", "DRAM_SEG"],
    "UCX": ["DRAM_SEG", "VRAM_SEG"],
}


class nixl_thread_sync_t(enum.Enum):
    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = nixl_thread_sync_t
NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


@dataclasses.dataclass
class nixlAgentConfig:
    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = NIXL_THREAD_SYNC_DEFAULT
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False


class nixlAgent:
    """A program puts one in ``nixl_agent.agent`` to choose how threads are synchronised.

    Here every agent is safe for any thread, so its configuration has no effect.
    """

    def __init__(self, name: str, config: nixlAgentConfig) -> None:
        self.name, self.config = name, config

    def getAvailPlugins(self) -> list[str]:
        return list(PLUGINS)


@dataclasses.dataclass
class nixlXferTelemetry:
    """Its times are in microseconds."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0
