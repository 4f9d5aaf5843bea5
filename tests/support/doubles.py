"""Builds the libraries of tests/doubles, which stand in for hardware that is absent."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests/doubles"


def _include(package, header):
    """The folder of a real header, from one of NVIDIA's Python packages or a toolkit."""
    folders = [Path(entry, "nvidia", package, "include") for entry in sys.path]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    return next((folder for folder in folders if (folder / header).exists()), None)


cuda_include = functools.partial(_include, "cuda_runtime", "cuda.h")
cufile_include = functools.partial(_include, "cufile", "cufile.h")


@functools.cache
def built(source, soname, *options):
    """The path of the library, in a folder of its own."""
    inputs = [SOURCES / source, *SOURCES.rglob("*.hpp"), *ROOT.glob("native/**/*_abi.hpp")]
    inputs += [ROOT / "native/device/kernels.hpp", ROOT / "native/memory/formats.hpp"]
    contents = [path.read_bytes() for path in sorted(inputs)]
    digest = hashlib.sha256(b"".join([*contents, repr(options).encode()])).hexdigest()
    library = ROOT / "build/doubles" / f"{Path(source).stem}-{digest[:16]}" / soname
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
            command += ["-fvisibility=hidden", f"-Wl,-soname,{soname}", f"-I{ROOT}/native"]
            command += [SOURCES / source, *options, "-o", f"{library}.new"]
            subprocess.run(command, check=True, env={**os.environ, "LD_PRELOAD": ""})
            os.rename(f"{library}.new", library)
    return library


def loaded(source, soname, *options):
    """Once it is loaded, the loader gives it to whoever asks for `soname`."""
    return ctypes.CDLL(str(built(source, soname, *options)))
