"""Starting, forking and ending a process in wire mode."""

import os
import subprocess
import sys
import textwrap
from ctypes.util import find_library

import pytest

from tensorferry.compat import ucxx
from tests.support import PATIENCE
from tests.support.outside import ROOT, confined

PRELUDE = """
import asyncio, os, socket, pytest
from tensorferry.compat import ucxx
from tests.ucxx_wire.lab import pair
from tests.ucxx_wire.scripts import active, check, data, filled, plain
"""


def run_program(settings, text):
    done = subprocess.run(
        [*confined(), sys.executable, "-c", PRELUDE + textwrap.dedent(text)],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TENSORFERRY_KEY", "secret", "TENSORFERRY_KEY"),
        ("TENSORFERRY_SECURITY", "encrypt", "TENSORFERRY_SECURITY"),
        ("TENSORFERRY_UCXX_WIRE", "maybe", "1 or 0"),
    ],
)
def test_it_refuses_to_start_with_a_key_or_an_unclear_switch(monkeypatch, variable, value, cause):
    monkeypatch.setenv("TENSORFERRY_UCXX_WIRE", "1")
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(ucxx.core, "_ctx", None)
    with pytest.raises(ucxx.exceptions.UCXConfigError, match=cause):
        ucxx.init()


@pytest.mark.parametrize("wire", ["0", "1"])
def test_an_empty_key_is_refused_in_either_mode(monkeypatch, wire):
    monkeypatch.setenv("TENSORFERRY_UCXX_WIRE", wire)
    monkeypatch.setenv("TENSORFERRY_KEY", "")
    monkeypatch.setattr(ucxx.core, "_ctx", None)
    with pytest.raises(ucxx.exceptions.UCXConfigError, match="TENSORFERRY_KEY is empty"):
        ucxx.init()


def test_without_ucx_it_says_how_to_get_it():
    run_program(
        {"TENSORFERRY_UCXX_WIRE": "1", "TENSORFERRY_UCX_LIBRARY": "/absent/libucp.so.0"},
        """
        with pytest.raises(ucxx.exceptions.UCXConfigError, match="install UCX"):
            ucxx.create_listener(print)
        """,
    )


def test_an_old_ucx_is_refused():
    if find_library("ucp") is None:
        pytest.skip("needs a distribution's UCX")
    run_program(
        {"TENSORFERRY_UCXX_WIRE": "1"},
        """
        try:
            assert ucxx.get_ucx_version() >= (1, 19)
        except ucxx.exceptions.UCXConfigError as error:
            assert "1.19 or later" in str(error)
        """,
    )


def test_options_the_limit_reset_fork_and_an_exit_with_everything_open(settings):
    run_program(
        settings | {"TENSORFERRY_UCXX_MAX_MESSAGE_BYTES": "4000000"},
        """
        ucxx.init({"TLS": "tcp"})
        assert ucxx.get_active_transports() == {"tcp"}
        assert ucxx.get_ucx_version() >= (1, 19)
        ucxx.reset()

        async def talk():
            async with pair() as (client, server):
                await asyncio.gather(active(client, True), active(server, False))
                sending = asyncio.gather(client.am_send(data(4_000_001)), return_exceptions=True)
                with pytest.raises(ucxx.exceptions.UCXError, match="limit of 4000000"):
                    await server.am_recv()
                await sending

        async def connect():
            accepted = asyncio.Queue()
            listener = ucxx.create_listener(accepted.put_nowait)
            client = await ucxx.create_endpoint("127.0.0.1", listener.port)
            return listener, client, await accepted.get()

        listener, client, server = asyncio.run(connect())
        if (pid := os.fork()) == 0:
            with pytest.raises(ucxx.exceptions.UCXCloseError, match="fork"):
                asyncio.run(client.send(b"from the fork"))
            with pytest.raises(ucxx.exceptions.UCXConfigError, match="forked.*spawn"):
                asyncio.run(talk())
            raise SystemExit
        assert os.waitpid(pid, 0)[1] == 0
        listener.close()
        socket.create_server(("", listener.port)).close()
        asyncio.run(talk())

        async def go_on():
            await asyncio.gather(plain(client, True), plain(server, False))
            await client.send(b"never received")

        asyncio.run(go_on())
        """,
    )
