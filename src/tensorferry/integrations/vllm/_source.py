"""Where a worker's weights come from, as the user's JSON gives it."""

import os
import re
from collections.abc import Generator
from dataclasses import dataclass, fields
from typing import Any, Self

import tensorferry as ferry
from tensorferry._errors import InvalidArgumentError

Weights = Generator[tuple[str, Any], None, None]

_URL_OR_TICKET = re.compile(r"\s*ferry(://|\d+-)")


@dataclass(frozen=True)
class Source:
    """A share's URL or ticket, or a checkpoint's path or URL, and how to read it."""

    source: str | None = None
    version: int | None = None
    max_bytes: int = 1 << 30
    timeout: float = 30.0

    @classmethod
    def parse(cls, options: object, subject: str) -> Self:
        known = [field.name for field in fields(cls)]
        if not isinstance(options, dict):
            raise InvalidArgumentError(f"{subject} is a JSON object, not {type(options).__name__}")
        if unknown := sorted(options.keys() - known):
            raise InvalidArgumentError(f"{subject} has {unknown}, but takes only {known}")
        parsed = cls(**options)
        text, version = parsed.source, parsed.version
        for name, valid, expected in [
            ("source", text is None or (isinstance(text, str) and text), "a URL, ticket or path"),
            ("version", version is None or _is_at_least(0, version), "an integer from 0"),
            ("max_bytes", _is_at_least(1, parsed.max_bytes), "an integer from 1"),
            ("timeout", _is_at_least(0, parsed.timeout, float), "a number of seconds"),
        ]:
            if not valid:
                raise InvalidArgumentError(
                    f"{name} in {subject} is {expected}, not {options[name]!r}"
                )
        if version is not None and not parsed.is_share:
            raise InvalidArgumentError(f"{subject} has a version, but its source is not a share")
        return parsed

    @property
    def is_share(self) -> bool:
        text = self.source or ""
        return bool(_URL_OR_TICKET.match(text)) and not os.path.exists(text)

    def newest_version(self) -> int:
        """It moves no tensor."""
        assert self.source is not None
        with ferry.Engine(timeout=self.timeout) as engine:
            return engine.subscribe(self.source, names=[], relay=False).sync()

    def weights(self) -> Weights:
        """Each whole tensor in host memory, from which vLLM copies this worker's part."""
        assert self.source is not None
        if not self.is_share:
            yield from ferry.load_each(self.source, max_bytes=self.max_bytes)
            return
        with ferry.Engine(timeout=self.timeout) as engine:
            yield from engine.subscribe(self.source).tensors(
                max_bytes=self.max_bytes, version=self.version, framework="torch", device="cpu"
            )


def _is_at_least(lowest: int, value: Any, other_type: type = int) -> bool:
    return type(value) in (int, other_type) and value >= lowest
