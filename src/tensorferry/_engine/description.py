"""What a region says of its contents. It is JSON, so reading a peer's runs none of its code."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from tensorferry._errors import FerryError, PeerLostError

# What reading JSON of the wrong form can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def encode(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


@contextlib.contextmanager
def decoding(description: bytes, peer: str) -> Iterator[Any]:
    """Give the fields, and blame the peer for whatever is wrong with them in the block."""
    try:
        yield json.loads(description)
    except FerryError:
        raise
    except MALFORMED as error:
        raise PeerLostError(f"{peer} sent a description that makes no sense: {error!r}") from None
