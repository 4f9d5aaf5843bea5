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
OPTIONS += ["--device-as-default-execution-space", "--fmad=false"]
# NVRTC has no standard library. This is as much of one as memory/formats.hpp uses.
HEADERS = {
    "cstdint": """#pragma once
        using uint8_t = unsigned char;
        using uint16_t = unsigned short;
        using uint32_t = unsigned;
        using int32_t = int;""",
    "bit": """#pragma once
        namespace std {
        template <class To, class From> To bit_cast(From from) {
          To to;
          memcpy(&to, &from, sizeof to);
          return to;
        }}""",
    "limits": """#pragma once
        namespace std {
        template <class T> struct numeric_limits {
          static T quiet_NaN() {
            return sizeof(T) == 4 ? __int_as_float(0x7fc00000)
                                  : __longlong_as_double(0x7ff8ll << 48);
          }
        };}""",
}


def _strings(texts: list[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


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
    headers = len(HEADERS), _strings(list(HEADERS.values())), _strings(list(HEADERS))
    nvrtc.nvrtcCreateProgram(byref(program), source, b"kernels.cu", *headers)
    options = _strings(OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(text_of("ProgramLog"))
    lines = [line.rstrip() for line in text_of("PTX").splitlines()]
    code = [line for line in lines if line and not line.lstrip().startswith("//")]
    return "\n".join(["// Generated from kernels.cu by `make ptx`.", *code])


if __name__ == "__main__":
    print(compile_kernels())
