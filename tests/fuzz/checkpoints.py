"""The header of a safetensors file, and the index of a sharded checkpoint."""

import json

import numpy as np
import safetensors

import tensorferry as ferry
from tests.fuzz.target import RefusedError, Target

TENSORS = {
    "a": np.arange(6, dtype=np.float32).reshape(2, 3),
    "b": np.zeros((0, 2)),
    "c": np.ones((), bool),
}


class Headers(Target):
    """What both we and the safetensors library accept must hold the same bytes."""

    textual = True

    def __init__(self, folder):
        super().__init__(folder)
        self.file = folder / "model.safetensors"
        ferry.save(TENSORS, self.file, metadata={"format": "np"})
        whole = self.file.read_bytes()
        end = 8 + int.from_bytes(whole[:8], "little")
        self.seeds, self.data = [whole[8:end], whole], whole[end:]

    def feed(self, data):
        # A bare header is given its length, which mutation would seldom keep right.
        if data.startswith(b"{"):
            data = len(data).to_bytes(8, "little") + data + self.data
        self.file.write_bytes(data)
        ours = ferry.load(self.file, framework="numpy")
        try:
            theirs = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError:
            return
        assert {name: array.tobytes() for name, array in ours.items()} == {
            name: bytes(tensor["data"]) for name, tensor in theirs.items()
        }


class Indexes(Target):
    textual = True

    def __init__(self, folder):
        super().__init__(folder)
        for name, tensor in TENSORS.items():
            ferry.save({name: tensor}, folder / f"{name}.safetensors")
        shards = {name: f"{name}.safetensors" for name in TENSORS}
        self.seeds = [json.dumps({"metadata": {"total_size": 25}, "weight_map": shards}).encode()]

    def feed(self, data):
        (self.folder / "model.safetensors.index.json").write_bytes(data)
        try:
            ferry.load(self.folder, framework="numpy")
        except FileNotFoundError as error:
            raise RefusedError from error
