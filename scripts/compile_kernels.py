"""Prints the PTX of the copy kernels. `make ptx` writes it to native/device/kernels.ptx.

An old NVRTC compiles them, since a driver refuses PTX of a version newer than its own.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from importlib.metadata import distribution
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "native"
OPTIONS = ["--gpu-architecture=compute_60", "--std=c++17", f"--include-path={NATIVE}"]


def compile_kernels() -> str:
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu11").locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.11.8"))
    nvrtc, program = ctypes.CDLL(str(folder / "libnvrtc.so.11.2")), c_void_p()

    def text_of(what: str) -> str:
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    source = (NATIVE / "device/kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(byref(program), source, b"kernels.cu", 0, None, None)
    options = (c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(text_of("ProgramLog"))
    lines = [line.rstrip() for line in text_of("PTX").splitlines()]
    code = [line for line in lines if line and not line.lstrip().startswith("//")]
    return "\n".join(["// Generated from kernels.cu by `make ptx`.", *code])


if __name__ == "__main__":
    print(compile_kernels())
