"""Asks a real GPU what the design rests on and only vendors' sources have told us."""

import contextlib
import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_void_p
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import tensorferry as ferry
from benchmarks.devices.plain_cuda import PlainCuda
from tensorferry.cli._child import in_child

_MIB = 1 << 20
# It ends when the GPU's clock, which counts nanoseconds, has gone on by one second.
_LONG_KERNEL = b"""
.version 7.0
.target sm_60
.address_size 64
.visible .entry spin() {
  .reg .u64 end, time;
  .reg .pred more;
  mov.u64 end, %globaltimer;
  add.u64 end, end, 1000000000;
again:
  mov.u64 time, %globaltimer;
  setp.lt.u64 more, time, end;
  @more bra again;
  ret;
}
"""


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@contextlib.contextmanager
def _export() -> Iterator[bytes]:
    cuda, handle = PlainCuda(), _IpcHandle()
    cuda.call("cuIpcGetMemHandle", byref(handle), cuda.allocate(64 * _MIB))
    yield bytes(handle)


def _milliseconds(work: Callable[[], object]) -> str:
    began = time.perf_counter()
    work()
    return f"{1e3 * (time.perf_counter() - began):.2f} ms"


def _best(work: Callable[[], object]) -> str:
    return min((_milliseconds(work) for _ in range(6)), key=lambda text: float(text.split()[0]))


def which_calls_wait_for_a_kernel_of_one_second(cuda: PlainCuda, engine: ferry.Engine) -> str:
    module = cuda.made_by("cuModuleLoadData", _LONG_KERNEL)
    kernel, stream = cuda.made_by("cuModuleGetFunction", module, b"spin"), cuda.new_stream()
    one, other = cuda.allocate(_MIB), cuda.allocate(_MIB)
    copy = cuda.copier("DtoD", one.value or 0, other.value or 0, _MIB)
    host, imported = np.ones(_MIB, np.uint8), c_void_p()

    def open_import() -> None:
        cuda.call("cuIpcOpenMemHandle_v2", byref(imported), _IpcHandle.from_buffer_copy(handle), 1)

    def close_import() -> None:
        cuda.enter()
        cuda.call("cuIpcCloseMemHandle", imported)

    def copy_beside_a_close() -> None:
        open_import()
        threading.Thread(target=close_import).start()
        time.sleep(0.05)
        copy()

    calls: dict[str, Callable[[], object]] = {
        "a copy on another stream": copy,
        "cuIpcOpenMemHandle": open_import,
        "cuIpcCloseMemHandle": close_import,
        "50 ms, then a copy while another thread closes an import": copy_beside_a_close,
        "cuMemAlloc": lambda: cuda.allocate(32 * _MIB),
        "cuMemHostAlloc": lambda: cuda.pinned(2 * _MIB),
        "cuMemHostRegister": lambda: cuda.call(
            "cuMemHostRegister_v2", c_void_p(host.ctypes.data), c_size_t(_MIB), 1
        ),
        "cuMemHostUnregister": lambda: cuda.call("cuMemHostUnregister", c_void_p(host.ctypes.data)),
        "cuModuleLoadData": lambda: cuda.made_by("cuModuleLoadData", _LONG_KERNEL),
    }
    answers = []
    with in_child(_export) as handle:
        for name, call in calls.items():
            cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None)
            answers.append(f"{name}: {_milliseconds(call)}")
            cuda.call("cuStreamSynchronize", stream)
    return "\n".join(answers)


def is_our_kernel_faster_than_a_batch(cuda: PlainCuda, engine: ferry.Engine) -> str:
    src, dst = (engine.empty(128 * _MIB, "u1", device="cuda:0") for _ in range(2))
    remote, answers = engine.open(engine.register(src).ticket), []
    for size in (4096, 32768, 65536):
        count = min(src.nbytes // size, 4096)
        to, source = np.arange(count) * size, np.random.default_rng(0).permutation(count) * size
        batch = cuda.batch_copier(to + dst.address, source + src.address, size)
        ours = _best(lambda: remote.read_blocks(dst, to, source, size))  # noqa: B023
        answers.append(f"{count} blocks of {size} bytes: ours {ours}, one batch {_best(batch)}")
    return "\n".join(answers)


def how_fast_are_strided_reads(cuda: PlainCuda, engine: ferry.Engine) -> str:
    torch = import_module("torch") if find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        return "not asked: it needs a torch that has CUDA"

    def compare(view: Any) -> str:
        remote, dst = engine.open(engine.register(view).ticket), view.contiguous()
        theirs = _best(lambda: (dst.copy_(view), torch.cuda.synchronize()))
        return f"ours {_best(lambda: remote.read(dst))}, torch {theirs}"

    weight = torch.empty(4096, 4096, dtype=torch.bfloat16, device="cuda")
    views = {
        "columns": weight[:, :2048],
        "one head": weight.view(-1, 8, 128)[:, 0],
        "transposed": weight[:1024, :1024].T,
    }
    return "\n".join(f"{name}: {compare(view)}" for name, view in views.items())


def is_a_jax_result_awaited(cuda: PlainCuda, engine: ferry.Engine) -> str:
    jax = import_module("jax") if find_spec("jax") else None
    if jax is None or jax.default_backend() != "gpu":
        return "not asked: it needs a jax that has CUDA"
    slow = jax.jit(
        lambda x, k: jax.lax.fori_loop(0, 40, lambda _, y: y @ x, x, unroll=True)[:64] + k
    )
    eye, target = jax.numpy.eye(8192), np.zeros((64, 8192), "f4")
    remote = engine.open(engine.register(target, writable=True).ticket)
    slow(eye, 0.0).block_until_ready()
    wrong = 0
    for k in range(1, 6):
        remote.write(result := slow(eye, float(k)))
        wrong += not np.array_equal(target, np.asarray(result))
    if wrong:
        raise AssertionError(f"{wrong} of 5 writes of a JAX result carried wrong bytes")
    return "yes: all of 5 writes carried the result"


def main() -> int:
    cuda, failures = PlainCuda(), 0
    questions = [
        is_our_kernel_faster_than_a_batch,
        which_calls_wait_for_a_kernel_of_one_second,
        how_fast_are_strided_reads,
        is_a_jax_result_awaited,
    ]
    for question in questions:
        print(f"{question.__name__.replace('_', ' ').capitalize()}?", flush=True)
        try:
            with ferry.Engine() as engine:
                print(question(cuda, engine), end="\n\n", flush=True)
        except Exception:
            failures += 1
            traceback.print_exc()
    return failures


if __name__ == "__main__":
    sys.exit(main())
