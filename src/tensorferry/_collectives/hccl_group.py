"""A group that hands a call to libhccl when every rank's tensors are on a real NPU.

The ranks first vote over their channels. So calls that differ never reach the library, where they
would hang, and what it cannot take, such as a strided tensor or float64, is staged as usual.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from tensorferry import _native
from tensorferry._buffers import Spec, View, copy, view_of
from tensorferry._buffers.arrays import new_array
from tensorferry._collectives import hccl
from tensorferry._collectives.group import Group, PerRank, collective
from tensorferry._collectives.mesh import Directory
from tensorferry._collectives.operands import Slices
from tensorferry._collectives.rounds import header_for
from tensorferry._errors import FerryError, PeerLostError, TransferTimeoutError

_VOTE_TAG = 1


class HcclGroup(Group):
    def __init__(
        self, rank: int, size: int, directory: Directory, host: str, timeout: float
    ) -> None:
        super().__init__(rank, size, directory, host, timeout)
        # Keyed by the member ranks and the device of each.
        self._communicators: dict[tuple[tuple[int, int], ...], hccl.Communicator] = {}

    def close(self) -> None:
        try:
            while self._communicators and not self._mesh.engine._native.inherited:
                self._communicators.popitem()[1].close()
        finally:
            super().close()

    def allreduce(self, tensor: object, op: str = "sum") -> None:
        def arguments(own: View) -> list[int]:
            return [own.address, own.address, *_reducing(own, op)]

        if not self._try("HcclAllReduce", [tensor], arguments, op=op):
            super().allreduce(tensor, op)

    def reduce(self, tensor: object, root: int, op: str = "sum") -> None:
        def arguments(own: View) -> list[int]:
            return [own.address, own.address, *_reducing(own, op), root]

        if not self._try("HcclReduce", [tensor], arguments, op=op, root=root):
            super().reduce(tensor, root, op)

    def broadcast(self, tensor: object, root: int) -> None:
        if not self._try("HcclBroadcast", [tensor], lambda own: _moving(own, root), root=root):
            super().broadcast(tensor, root)

    def allgather(self, outputs: PerRank, tensor: object) -> None:
        flat: list[View] = []

        def arguments(own: View) -> list[int]:
            flat.append(self._room_for_all(own))
            return [own.address, flat[0].address, own.spec.nbytes, hccl.BYTES]

        if self._try("HcclAllGather", self._with_parts(tensor, outputs), arguments):
            copy(outputs, flat[0])
        else:
            super().allgather(outputs, tensor)

    def reducescatter(self, tensor: object, inputs: PerRank, op: str = "sum") -> None:
        flat: list[View] = []

        def arguments(own: View) -> list[int]:
            flat.append(self._room_for_all(own))
            copy(flat[0], inputs)
            return [flat[0].address, own.address, *_reducing(own, op)]

        if not self._try("HcclReduceScatter", self._with_parts(tensor, inputs), arguments, op=op):
            super().reducescatter(tensor, inputs, op)

    def send(self, tensor: object, peer: int) -> None:
        if not self._try_pair("HcclSend", tensor, peer):
            super().send(tensor, peer)

    def recv(self, tensor: object, peer: int) -> None:
        if not self._try_pair("HcclRecv", tensor, peer):
            super().recv(tensor, peer)

    def _with_parts(self, tensor: object, parts: PerRank) -> Sequence[object]:
        return [] if isinstance(parts, Slices) or len(parts) != self.size else [tensor, *parts]

    def _room_for_all(self, own: View) -> View:
        return view_of(
            new_array(Spec((self.size * own.spec.nbytes,), "uint8", 1, device=own.device))
        )

    def _try(
        self,
        name: str,
        tensors: Sequence[object],
        arguments: Callable[[View], list[int]],
        op: str | None = None,
        root: int = 0,
    ) -> bool:
        own = _eligible(tensors, op) if 0 <= root < self.size else None
        votes = self._vote(_ballot(own, name, op, root))
        members = _members(range(self.size), votes)
        if own is None or members is None:
            return False
        self._run(name, own, arguments, members, lambda info: Group.broadcast(self, info, 0))
        # No rank leaves while another still waits, so a closed channel there means a failure.
        Group.barrier(self)
        return True

    @collective
    def _vote(self, ballot: bytes) -> list[bytes]:
        return list(map(bytes, self._algorithms.share(header_for("vote"), memoryview(ballot))))

    def _try_pair(self, name: str, tensor: object, peer: int) -> bool:
        """Only a sender with a tensor for the library waits for the receiver's vote."""
        own, sends = _eligible([tensor], None), name == "HcclSend"
        ours = _ballot(own, "send")
        theirs = bytearray(len(ours))
        if sends:
            self.start_send(ours, peer, _VOTE_TAG).wait()
        if own is not None or not sends:
            self.start_recv(theirs, peer, _VOTE_TAG).wait()
        if any(theirs) and not sends:
            self.start_send(ours, peer, _VOTE_TAG).wait()
        ranks = sorted([self.rank, peer])
        members = _members(ranks, [ours if rank == self.rank else bytes(theirs) for rank in ranks])
        if own is None or members is None:
            return False

        def share(info: bytearray) -> None:
            (self.start_send if self.rank < peer else self.start_recv)(info, peer, _VOTE_TAG).wait()

        self._run(name, own, lambda own: _moving(own, ranks.index(peer)), members, share)
        self.start_send(b"", peer, _VOTE_TAG).wait()
        self.start_recv(bytearray(), peer, _VOTE_TAG).wait()
        return True

    def _run(
        self,
        name: str,
        own: View,
        arguments: Callable[[View], list[int]],
        members: tuple[tuple[int, int], ...],
        share: Callable[[bytearray], None],
    ) -> None:
        ranks, deadline = [rank for rank, _ in members], time.monotonic() + self._mesh.timeout

        def check() -> None:
            for peer in ranks:
                if peer != self.rank and self._mesh.channels[peer].closed:
                    raise self._mesh.blame(peer, name, PeerLostError("it is gone"))
            if time.monotonic() > deadline:
                raise TransferTimeoutError(f"{name} did not end in {self._mesh.timeout:g} s")

        try:
            if members not in self._communicators:
                place = ranks.index(self.rank)
                device = members[place][1]
                info = bytearray(hccl.ROOT_INFO_BYTES) if place else hccl.new_root_info(device)
                share(info)
                self._communicators[members] = hccl.Communicator(len(ranks), info, place, device)
            _native.await_streams(own)
            self._communicators[members].run(name, arguments(own), (own, arguments), check)
        except BaseException as error:
            self._mesh.give_up(error)
            raise


def _eligible(tensors: Sequence[Any], op: str | None) -> View | None:
    """The first tensor, if the library can take them all. The staged path reports any error."""
    try:
        own, *others = [view_of(tensor) for tensor in tensors]
    except (FerryError, TypeError, ValueError):
        return None
    fits = own.on_device and own.device.startswith("npu") and own.contiguous and own.spec.nbytes
    fits = fits and (op is None or hccl.can_reduce(op, str(own.spec.dtype)))
    alike = all(each.spec.holds_the_same_as(own.spec) for each in others)
    return own if fits and alike and not own.readonly else None


def _ballot(own: View | None, *call: object) -> bytes:
    """The call and then the device's index, or all zeros for no."""
    if own is None or own.placement is None:
        return bytes(len(header_for("")) + 1)
    header = header_for("hccl", *call, str(own.spec.dtype), own.shape)
    return header + bytes([own.placement.device_index])


def _members(ranks: Sequence[int], votes: list[bytes]) -> tuple[tuple[int, int], ...] | None:
    if any(vote[:-1] != votes[0][:-1] for vote in votes):
        return None
    return tuple((rank, vote[-1]) for rank, vote in zip(ranks, votes, strict=True))


def _reducing(own: View, op: str) -> list[int]:
    return [math.prod(own.shape), hccl.REDUCIBLE[str(own.spec.dtype)], hccl.OPERATIONS[op]]


def _moving(own: View, rank: int) -> list[int]:
    return [own.address, own.spec.nbytes, hccl.BYTES, rank]
