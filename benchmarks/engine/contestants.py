"""Who takes part, and with which settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from benchmarks.engine.workloads import LARGE, READS, SMALL, SMALL_REPOSTED, WRITES, Workload
from benchmarks.harness.peers import UCX_SETTINGS, UCX_TCP_SETTINGS

TENSORFERRY = "tensorferry"


@dataclass(frozen=True)
class Contestant:
    name: str
    library: str
    title: str
    side: str  # The class that both processes run, under benchmarks.engine.sides.
    over_tcp: bool
    workloads: tuple[Workload, ...] = READS
    arguments: tuple[object, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    # Shown, but not the same work as the others do, so never the figure to beat.
    not_comparable: tuple[Workload, ...] = ()
    encrypts: bool = False

    @property
    def is_peer(self) -> bool:
        return self.library != TENSORFERRY

    @property
    def is_installed_peer(self) -> bool:
        """Whether it runs under the interpreter that has the peers."""
        return self.is_peer and self.library != "OpenSSL"


def _tensorferry(
    name: str, title: str, *, engine_memory: bool = False, over_tcp: bool = False
) -> Contestant:
    return Contestant(
        name=f"ferry-{name}",
        library=TENSORFERRY,
        title=f"tensorferry, {title}",
        side="with_tensorferry:TensorferrySide",
        over_tcp=over_tcp,
        workloads=READS + WRITES,
        arguments=(engine_memory, ["tcp"] if over_tcp else None),
    )


def _nixl(*, over_tcp: bool) -> Contestant:
    return Contestant(
        name="nixl-tcp" if over_tcp else "nixl-local",
        library="nixl",
        title="NIXL, tcp" if over_tcp else "NIXL",
        side="with_nixl:NixlSide",
        over_tcp=over_tcp,
        workloads=(*READS, SMALL_REPOSTED),
        settings={**(UCX_TCP_SETTINGS if over_tcp else UCX_SETTINGS), "UCX_MODULES": "^ib"},
    )


def _ucxx(progress_mode: str, *, over_tcp: bool) -> Contestant:
    return Contestant(
        name=f"ucxx-{'tcp' if over_tcp else 'local'}-{progress_mode}",
        library="ucxx",
        title=f"ucxx, {'tcp, ' if over_tcp else ''}{progress_mode}",
        side="with_ucxx:UcxxSide",
        over_tcp=over_tcp,
        settings={
            **(UCX_TCP_SETTINGS if over_tcp else UCX_SETTINGS),
            "UCXPY_PROGRESS_MODE": progress_mode,
            "UCXPY_IFNAME": "lo",
        },
        not_comparable=(SMALL,),
    )


_MOONCAKE = Contestant(
    name="mooncake-tcp",
    library="mooncake",
    title="Mooncake, tcp",
    side="with_mooncake:MooncakeSide",
    over_tcp=True,
    settings={
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "8192",  # The default refuses the batch.
        "MC_TCP_SLICE_SIZE": "4194304",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    },
)

FERRY_EMPTY = _tensorferry("empty", "engine.empty", engine_memory=True)
FERRY_NUMPY = _tensorferry("numpy", "NumPy array")
FERRY_TCP = _tensorferry("tcp", "tcp", over_tcp=True)

# Rivals stand close together, so that they meet the machine in the same state.
CONTESTANTS = (
    FERRY_EMPTY,
    FERRY_NUMPY,
    _nixl(over_tcp=False),
    _ucxx("blocking", over_tcp=False),
    _ucxx("polling", over_tcp=False),
    FERRY_TCP,
    _nixl(over_tcp=True),
    _ucxx("blocking", over_tcp=True),
    _ucxx("polling", over_tcp=True),
    _MOONCAKE,
)

FERRY_ENCRYPT = replace(
    _tensorferry("encrypt", "encrypt (the default)", over_tcp=True), encrypts=True
)
FERRY_AUTHENTICATE = replace(
    _tensorferry("authenticate", "authenticate", over_tcp=True),
    settings={"TENSORFERRY_SECURITY": "authenticate"},
)

BETWEEN_HOSTS = (
    Contestant(
        name="openssl-loop",
        library="OpenSSL",
        title="a C loop over OpenSSL",
        side="with_openssl:OpenSslSide",
        over_tcp=True,
        workloads=(LARGE,),
        encrypts=True,
    ),
    FERRY_ENCRYPT,
    FERRY_AUTHENTICATE,
    *(each for each in CONTESTANTS if each.is_peer and each.over_tcp),
)
