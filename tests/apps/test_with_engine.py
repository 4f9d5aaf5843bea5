"""Frames travel straight into and out of an application's buffers."""

import subprocess
import sys

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.apps import AppFileError, AppRunError, IPUAppAlreadyLoaded
from tests.apps import graphs as g

CAMERA = """
import sys, numpy as np, tensorferry as ferry
with ferry.Engine() as engine:
    frame = engine.empty((4, 16), np.uint8)
    frame[:] = np.arange(0, 256, 4).reshape(4, 16)
    print(engine.register(frame).ticket, flush=True)
    print(engine.open(sys.stdin.readline().strip()).read().tobytes().hex())
"""


@pytest.mark.parametrize("transport", ["mapped", "ring", "tcp"])
def test_a_frame_comes_from_another_process_and_goes_back(app, transport):
    source, target = app.allocate((4, 16)), app.allocate((4, 16))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", CAMERA], **pipes) as camera,
        ferry.Engine(transports=sorted({transport, "tcp"})) as engine,
    ):
        remote = engine.open(camera.stdout.readline().strip())
        assert remote.read(source) is source
        assert remote.transport == transport
        source.sync_to_npu()
        app.call(source, target)
        target.sync_from_npu()
        reply, _ = camera.communicate(f"{engine.register(target).ticket}\n", timeout=30)
    assert list(bytes.fromhex(reply)) == [255 * (x > 100) for x in range(0, 256, 4)]


def test_a_peer_can_write_into_a_buffer(app):
    frame, source = g.noise(64), app.allocate(64)
    with ferry.Engine() as owner, ferry.Engine() as peer:
        peer.open(owner.register(source, writable=True).ticket).write(frame)
    assert bytes(source.bo.map()) == frame.tobytes()


def test_a_frame_comes_from_a_file(app, tmp_path):
    frames = g.noise(3, 64)
    frames.tofile(tmp_path / "video")
    source, target = app.allocate(64), app.allocate(64)
    with open(tmp_path / "video", "rb") as video:
        for frame in frames:
            video.readinto(source)
            source.sync_to_npu()
            app.call(source, target)
            target.sync_from_npu()
            assert np.array_equal(target, np.where(frame > 100, 255, 0))


@pytest.mark.parametrize("error", [AppFileError, AppRunError, IPUAppAlreadyLoaded])
def test_errors_have_the_librarys_base(error):
    assert issubclass(error, ferry.FerryError)
