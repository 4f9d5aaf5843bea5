"""The four files of an NPU application. What loads is also run, on the CPU device."""

import os
import warnings
from unittest import mock

import numpy as np

from tensorferry import apps
from tests.fuzz.target import RefusedError, Target
from tests.support.outside import ROOT

GRAPH = (ROOT / "examples/apps/myapp.mlir").read_text()


class Application(Target):
    """Replaces one file of a working application."""

    suffix: str
    textual = True
    patience = 0.05

    def __init__(self, folder):
        super().__init__(folder)
        self.enter_context(mock.patch.dict(os.environ, TENSORFERRY_APP_DEVICE="cpu"))
        self.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        self.xclbin = apps.write_application(folder / "myapp.xclbin", GRAPH)
        self.file = self.xclbin.with_suffix(self.suffix)
        self.seeds = [self.file.read_bytes()]

    def feed(self, data):
        self.file.write_bytes(data)
        with apps.AppRunner(self.xclbin) as app:
            repr(app.Signature)
            if len(app.Signature.parameters) < 4:
                raise RefusedError("its kernel has no room for two buffers")
            app.call(app.allocate(256), app.allocate(256), timeout=self.patience)


class Xclbins(Application):
    suffix = ".xclbin"
    textual = False


class Handoffs(Application):
    suffix = ".json"


class Sequences(Application):
    suffix = ".seq"

    def feed(self, data):
        self.file.write_bytes(data)
        sequence, copy = apps.Sequence(self.file), self.folder / "copy.seq"
        sequence.txt(copy, annotated=True)
        assert np.array_equal(apps.Sequence(copy).buffer, sequence.buffer)
        super().feed(data)


class Graphs(Application):
    suffix = ".mlir"

    def feed(self, data):
        apps.write_application(self.folder / "other.xclbin", data.decode(errors="replace"))
        super().feed(data)
