"""``--load-format tensorferry``."""

import copy
import time
from dataclasses import replace
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import DefaultModelLoader

from tensorferry.integrations.vllm._source import Source, Weights


class FerryModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM still finds a model's own files and checks what was loaded. Only the reading differs."""

    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        options = load_config.model_loader_extra_config
        self._source = Source.parse(options, "--model-loader-extra-config")
        # The base class refuses a format or an option that is not its own.
        plain = copy.copy(load_config)
        plain.load_format, plain.model_loader_extra_config = "safetensors", {}
        super().__init__(plain)

    def download_model(self, model_config: Any) -> None:
        if self._source.source is None:
            super().download_model(model_config)

    def _get_weights_iterator(self, part: Any) -> Weights:
        if not self.counter_before_loading_weights:  # The base class logs the time since then.
            self.counter_before_loading_weights = time.perf_counter()
        for source in self._sources_of(part):
            for name, tensor in source.weights():
                yield part.prefix + name, tensor

    def _sources_of(self, part: Any) -> list[Source]:
        # A draft model, or an encoder with a checkpoint of its own, comes through this loader too.
        served = get_current_vllm_config().model_config.model
        if self._source.source and part.model_or_path == served and not part.subfolder:
            return [_same_on_all_workers(self._source)]
        _, files, *_ = self._prepare_weights(
            part.model_or_path, part.subfolder, part.revision, False, part.allow_patterns_overrides
        )
        return [Source(file, max_bytes=self._source.max_bytes) for file in sorted(files)]


def _same_on_all_workers(source: Source) -> Source:
    """Workers that each took the newest version of a running trainer could get different ones."""
    workers = get_world_group()
    if workers.world_size == 1 or not source.is_share or source.version is not None:
        return source
    newest = source.newest_version() if workers.is_first_rank else None
    return replace(source, version=workers.broadcast_object(newest))
