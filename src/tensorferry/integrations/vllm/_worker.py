"""The weight-transfer backend in each of vLLM's workers."""

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from tensorferry._errors import InvalidArgumentError, UnavailableError
from tensorferry.integrations.vllm._source import Source


@dataclass
class NoInitInfo:
    """Each update names its source, so a trainer may restart or move between two."""


class FerryWorkerEngine(WeightTransferEngine):  # type: ignore[misc]
    """One ``update_weights`` streams one whole version into the model.

    vLLM takes a model's layers apart for a reload. That begins and ends within the one call, so a
    trainer that dies between two calls leaves a model that works.
    """

    init_info_cls = NoInitInfo
    update_info_cls = Source
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._refusals = contextlib.ExitStack()

    def init_transfer_engine(self, init_info: NoInitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        pass

    def parse_update_info(self, update_dict: dict[str, Any]) -> Source:
        source = Source.parse(update_dict, "update_info")
        if source.source is None:
            raise InvalidArgumentError("update_info needs a source: a share or a checkpoint")
        if source.is_share and source.version is None:
            raise InvalidArgumentError(
                "update_info needs the share's version, so that all workers take the same one"
            )
        return source

    def receive_weights(self, update_info: Source) -> None:
        # Another worker may have changed its part of the model, even if this one fails at once.
        may_be_mixed = self.parallel_config.world_size_across_dp > 1
        try:
            with contextlib.closing(update_info.weights()) as weights:
                first = list(itertools.islice(weights, 1))
                may_be_mixed = True
                self._reload(itertools.chain(_draining(first), weights))
        except BaseException as error:
            if may_be_mixed:
                self._refuse_to_run(f"{type(error).__name__}: {error}")
            raise
        self._refusals.close()

    def _reload(self, weights: Iterable[tuple[str, Any]]) -> None:
        parameters = [name for name, _ in self.model.named_parameters()]
        reload.initialize_layerwise_reload(self.model)
        try:
            loaded = self.model.load_weights(weights)
            # A quantized layer has parameters and padding that no checkpoint fills.
            if self.model_config.quantization is None:
                _require_whole(self.model, set(parameters) - set(loaded or ()))
        except BaseException:
            # vLLM would fill the rest of a layer that has some of its tensors with rubbish.
            for progress in map(get_layerwise_info, self.model.modules()):
                progress.loaded_weights.clear()
                progress.load_numel = 0
            raise
        finally:
            reload.finalize_layerwise_reload(self.model, self.model_config)

    def _refuse_to_run(self, cause: str) -> None:
        def refuse(*_: object) -> NoReturn:
            raise UnavailableError(
                "the model may mix two versions, and cannot run until an update succeeds: "
                f"the last one failed with {cause}"
            )

        self._refusals.close()
        # A captured graph skips its modules' hooks, but the logits are computed outside it.
        for module in self.model.modules():
            self._refusals.enter_context(module.register_forward_pre_hook(refuse))


def _draining(items: list[Any]) -> Iterable[Any]:
    """It keeps no item that it has yielded."""
    while items:
        yield items.pop(0)


def _require_whole(model: Any, unreported: set[str]) -> None:
    """vLLM only warns of a layer that a reload leaves out, and not even of a fused one's part."""
    left_out = {name.rpartition(".")[0] for name in unreported}
    lacking = [
        name
        for name, layer in model.named_modules()
        if (progress := get_layerwise_info(layer)).can_load()
        and (isinstance(layer, LinearBase) if progress.load_numel else name in left_out)
    ]
    if lacking:
        more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
        raise InvalidArgumentError(
            f"an update has the whole model, but this one lacks tensors of {lacking[:3]}{more}"
        )
