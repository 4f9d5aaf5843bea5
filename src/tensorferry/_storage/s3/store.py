"""A bucket as a store. A folder is what comes before a slash in the keys."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from tensorferry._buffers.spec import Bytes
from tensorferry._errors import InvalidArgumentError
from tensorferry._plan.destination import reading
from tensorferry._plan.moves import Moves, Read
from tensorferry._plan.plan import Carry
from tensorferry._storage.s3.client import Client, Location, explaining
from tensorferry._storage.s3.ranges import Object, Piece, Ranges
from tensorferry._storage.s3.uploads import upload
from tensorferry._storage.store import Content, MissingCheckpointError, Store


class S3(Store):
    def __init__(self) -> None:
        self._client = Client()
        self._ranges = Ranges(self._client)
        self._probed: dict[str, Object] = {}

    def is_folder(self, path: str) -> bool:
        """An object comes first, so that loading one needs no right to list."""
        if path.endswith("/") or not Location.of(path).key:
            return True
        with contextlib.suppress(MissingCheckpointError):
            self._probed[path] = self._ranges.open(path)
            if self._probed[path].size:  # Some servers keep an empty object for a folder.
                return False
        return bool(self.names_in(path))

    def names_in(self, folder: str) -> list[str]:
        bucket, key = Location.of(folder)
        prefix = key and f"{key.removesuffix('/')}/"
        with explaining("listing", folder):
            pages = self._client.calls.get_paginator("list_objects_v2")
            return [
                entry["Key"].removeprefix(prefix)
                for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
                for entry in page.get("Contents", ())
                if entry["Key"] != prefix
            ]

    def open(self, path: str) -> Object:
        return self._probed.pop(path, None) or self._ranges.open(path)

    def read(self, targets: dict[Object, list[tuple[int, Bytes]]], direct: bool | None) -> None:
        self._ranges.read(
            [
                Piece(blob, at, array.data)
                for blob, wanted in targets.items()
                for at, array in wanted
            ]
        )

    def carry(self, blobs: list[Object], direct: bool | None) -> Carry:
        def read(reads: list[Read]) -> None:
            self._ranges.read(
                [
                    Piece(blobs[rank], start, array.data[place : place + nbytes])
                    for rank, array, runs in reads
                    for start, nbytes, place in runs.tolist()
                ]
            )

        return reading(read, Moves.read_by_arrays)

    @contextlib.contextmanager
    def writing(self, path: str, like: str | None = None) -> Iterator[Callable[[Content], None]]:
        if path.endswith("/") or not Location.of(path).key:
            raise InvalidArgumentError(f"{path} is a folder: name a file, or pass max_shard_bytes")
        yield functools.partial(upload, self._client, path)

    @contextlib.contextmanager
    def claiming(self, folder: str) -> Iterator[bool]:
        yield False

    def remove(self, path: str) -> None:
        with explaining("removing", path):
            self._client.calls.delete_object(**Location.of(path).arguments)

    def close(self) -> None:
        self._ranges.close()
        self._client.close()
