"""Prints what `yr.datasystem` answers to a series of calls, be it the original or the drop-in."""

import json
import socket

import numpy as np
from yr.datasystem import ErrorCode, Result, TransferEngine

answers = {}
placeholders = []


def ask(label, call, *args, **kwargs):
    try:
        answers[label] = call(*args, **kwargs).get_code().name
    except TypeError:
        answers[label] = "TypeError"


def free_address():
    """A bound socket keeps the kernel from handing the port out, and lets a listener have it."""
    placeholders.append(placeholder := socket.socket())
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{placeholder.getsockname()[1]}"


def before_initialize(engine, peer):
    ask("early: read", engine.transfer_sync_read, peer, 8, 8, 8)
    ask("early: read of nothing", engine.transfer_sync_read, peer, 8, 8, 0)
    ask("early: read to null", engine.transfer_sync_read, peer, 0, 8, 8)
    ask("early: read from null", engine.transfer_sync_read, peer, 8, 0, 8)
    ask("early: target without port", engine.transfer_sync_read, "127.0.0.1", 8, 8, 8)
    ask("early: target with port 0", engine.transfer_sync_read, "127.0.0.1:0", 8, 8, 8)
    ask("early: empty batch read", engine.batch_transfer_sync_read, peer, [], [], [])
    ask("early: unequal batch read", engine.batch_transfer_sync_read, peer, [8], [8, 8], [8])
    ask("early: batch read with a 0", engine.batch_transfer_sync_read, peer, [8, 0], [8, 8], [8, 8])
    ask("early: register", engine.register_memory, 4096, 8)
    ask("early: register nothing", engine.register_memory, 4096, 0)
    ask("early: register an empty batch", engine.batch_register_memory, [], [])
    ask("early: register an unequal batch", engine.batch_register_memory, [4096], [8, 8])
    ask("early: unregister an empty batch", engine.batch_unregister_memory, [])
    ask("early: finalize", engine.finalize)
    answers["early: port"] = engine.get_rpc_port()


def initialize(engine, own):
    for device in ["NPU:0", "npu:", "npu:-1", "", "npu:99999999999", "npu:0 "]:
        ask(f"device {device!r}", engine.initialize, own, "ascend", device)
    for address in ["", "127.0.0.1", "127.0.0.1:", ":80", "127.0.0.1:65536", "127.0.0.1:x"]:
        ask(f"address {address!r}", engine.initialize, address, "ascend", "npu:0")
    ask("address None", engine.initialize, None, "ascend", "npu:0")
    ask("initialize", engine.initialize, local_hostname=own, protocol="?", device_name="npu:99")
    answers["port is the one given"] = engine.get_rpc_port() == int(own.split(":")[1])
    ask("initialize twice", engine.initialize, free_address(), "ascend", "npu:0")
    ask("port in use", TransferEngine().initialize, own, "ascend", "npu:0")


def register(engine):
    ask("register", engine.register_memory, buffer_addr_regisrterch=0x10000, length=0x100)
    ask("duplicate", engine.register_memory, 0x10000, 0x100)
    ask("overlap from above", engine.register_memory, 0x100FF, 2)
    ask("overlap from below", engine.register_memory, 0xFFFF, 2)
    ask("adjacent", engine.register_memory, 0x10100, 0x100)
    ask("zero length", engine.register_memory, 0x20000, 0)
    ask("zero address", engine.register_memory, 0, 8)
    ask("wrapping", engine.register_memory, 2**64 - 8, 16)
    for label, value in [("negative", -1), ("float", 8.0), ("huge", 2**64), ("text", "8")]:
        ask(f"{label} length", engine.register_memory, 0x20000, value)
        ask(f"{label} entry", engine.batch_register_memory, [0x20000], [value])
    ask("tuples", engine.batch_register_memory, buffer_addrs=(0x30000,), lengths=(8,))
    ask("arrays", engine.batch_register_memory, np.array([0x31000]), np.array([8], np.uint32))
    ask("batch with an overlap", engine.batch_register_memory, [0x40000, 0x10000], [8, 8])
    ask("its first entry", engine.unregister_memory, 0x40000)
    ask("batch with a zero", engine.batch_register_memory, [0x50000, 0x51000], [8, 0])
    ask("the entry before the zero", engine.unregister_memory, buffer_addr_regisrterch=0x50000)
    ask("unregister inside", engine.unregister_memory, 0x10001)
    ask("unregister null", engine.unregister_memory, 0)
    ask("unregister an empty batch", engine.batch_unregister_memory, buffer_addrs=[])
    ask("unregister with a stranger", engine.batch_unregister_memory, [0x30000, 0x60000])
    ask("the entry before the stranger", engine.unregister_memory, 0x30000)


def after_finalize(engine, own):
    ask("finalize", engine.finalize)
    ask("finalize twice", engine.finalize)
    ask("late: register", engine.register_memory, 0x70000, 8)
    ask("initialize again", engine.initialize, own, "ascend", "npu:0")
    ask("an old registration", engine.unregister_memory, 0x10000)
    engine.finalize()


def values():
    ok = ErrorCode.kOk
    answers["codes"] = {name: int(code) for name, code in ErrorCode.__members__.items()}
    answers["a code"] = [ok == 0, bool(ok), ok.value, str(ok), repr(ok), ErrorCode(3).name]
    answers["success"] = [
        repr(Result()),
        Result().is_ok(),
        Result().get_msg(),
        Result() == Result(),
    ]
    failure = TransferEngine().register_memory(8, 8)
    answers["failure"] = [bool(failure), failure.is_error(), failure.to_string()[:12]]


engine, own = TransferEngine(), free_address()
before_initialize(engine, free_address())
initialize(engine, own)
register(engine)
after_finalize(engine, own)
values()
print(json.dumps(answers))
