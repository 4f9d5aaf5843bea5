"""Checkpoints made byte by byte, without the code under test."""

import json

from tests.support import pattern


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def raw(header, nbytes, padding=0):
    """A file with this header, and `pattern(nbytes)` as its data."""
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * padding
    return len(text).to_bytes(8, "little") + text + pattern(nbytes).tobytes()


def write_shard(path, **values):
    """Each tensor is four U8 of one value."""
    header = {name: entry("U8", [4], 4 * i, 4 * i + 4) for i, name in enumerate(values)}
    path.write_bytes(raw(header, 0) + b"".join(bytes([value] * 4) for value in values.values()))
    return path


def write_index(path, **homes):
    path.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return path


def firsts(tensors):
    return {name: int(tensor[0]) for name, tensor in tensors.items()}
