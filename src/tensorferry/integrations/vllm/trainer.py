"""The trainer's half of the weight-transfer backend. Importing this registers it with vLLM."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch.distributed as dist
from vllm.distributed.weight_transfer import (
    TrainerWeightTransferEngine,
    WeightTransferTrainerFactory,
)
from vllm.distributed.weight_transfer.base import TrainerInitInfo

import tensorferry as ferry
from tensorferry._errors import InvalidArgumentError
from tensorferry._weights import group as groups
from tensorferry._weights.waiting import Waiter
from tensorferry.integrations.vllm import NAME
from tensorferry.integrations.vllm._shards import tree_of
from tensorferry.integrations.vllm._source import Source

__all__ = ["FerryTrainerEngine", "FerryTrainerInitInfo"]


@dataclass(kw_only=True)
class FerryTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """What ``WeightTransferTrainerFactory.trainer_init`` takes, beside ``rank``.

    Args:
        engine: Serves this rank's shards. By default a new one does, on loopback.
        group: The trainer's ranks. By default that is torch's default group, if there is one.
        name: Gives the share a URL, from which a new server can start.
        dtype: The type to which floats are cast before they move.
        version: The number of the weights as they are now. Each ``send_weights`` adds one.
        max_bytes: How much of a version each worker holds at a time.
        timeout: How many seconds a worker waits without progress.
    """

    backend: ClassVar[str] = NAME

    engine: ferry.Engine | None = None
    group: Any = None
    name: str | None = None
    dtype: Any = None
    version: int = 0
    max_bytes: int = Source.max_bytes
    timeout: float = Source.timeout


class FerryTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Keeps the trainer's weights in ``share``, and tells vLLM which version to read from it.

    ``trainer_init`` and ``send_weights`` are collective, and raise on every rank or on none.
    """

    init_info_cls = FerryTrainerInitInfo

    def __init__(self, init_info: FerryTrainerInitInfo, *, client: Any, source: Any) -> None:
        if not hasattr(source, "iter_local"):
            raise TypeError(
                "source is one of vLLM's WeightSource objects, such as ModuleSource(model), "
                f"not {type(source).__name__}"
            )
        rank, group = init_info.rank, init_info.group
        super().__init__(client=client, source=source, is_sender=init_info.is_sender, rank=rank)
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        self._limits = {"max_bytes": init_info.max_bytes, "timeout": init_info.timeout}
        with contextlib.ExitStack() as cleanup:
            engine = init_info.engine or cleanup.enter_context(ferry.Engine())
            self._ranks = cleanup.enter_context(groups.join(engine, group))
            with self._together():
                Source.parse(self._limits, "FerryTrainerInitInfo")
                if rank != self._ranks.rank:
                    raise InvalidArgumentError(
                        f"rank is {rank}, but this is rank {self._ranks.rank} "
                        f"in a group of {self._ranks.size}"
                    )
                if self.is_sender:
                    client.init_weight_transfer_engine({})
            self.share = engine.share(
                lambda: tree_of(source, rank),
                name=init_info.name,
                group=group,
                dtype=init_info.dtype,
                version=init_info.version,
                # Only a server that starts from the URL reads while the next version is published.
                keep=1 if init_info.name is None else 2,
            )
            cleanup.enter_context(self.share)
            self._cleanup = cleanup.pop_all()

    @classmethod
    def trainer_init(
        cls, init_info: FerryTrainerInitInfo, *, client: Any, source: Any = None
    ) -> Self:
        return cls(init_info, client=client, source=source)

    def send_weights(self) -> None:
        """Publish the next version, and return once vLLM has loaded it."""
        version = self.share.publish()
        # Unlike a ticket, a URL shows no secret to whoever sees the request.
        source = self.share.url or str(self.share.ticket)
        with self._together():
            if self.is_sender:
                self.client.start_weight_update()
                self.client.update_weights({"source": source, "version": version, **self._limits})
                self.client.finish_weight_update(str(version))

    def shutdown(self) -> None:
        """Close the share, and the engine unless it is the caller's."""
        self._cleanup.close()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        with self._ranks.call(Waiter()):
            # Only a call's first step has a deadline, and vLLM may take long over the block.
            self._ranks.barrier()
            yield
            self._ranks.barrier()


WeightTransferTrainerFactory.register_engine(NAME, FerryTrainerEngine)
