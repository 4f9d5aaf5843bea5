"""The bytes of each tensor in a safetensors file, for the demo."""

import json
import os

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry

_MAX_HEADER_BYTES = 100_000_000


def read_checkpoint(path: str, engine: ferry.Engine) -> dict[str, NDArray[np.uint8]]:
    if os.path.isdir(path):
        path = os.path.join(path, "model.safetensors")
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        room = os.fstat(file.fileno()).st_size - 8 - length
        try:
            if length > _MAX_HEADER_BYTES or room < 0:
                raise ValueError("its header is longer than the file or the limit")
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            tensors = {}
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                if not 0 <= start <= end <= room:
                    raise ValueError(f"{name} lies outside the file")
                tensors[name] = engine.empty(end - start, np.uint8)
                file.seek(8 + length + start)
                file.readinto(tensors[name])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ferry.CheckpointError(f"{path} is not a safetensors file: {error}") from None
    return tensors
