"""GPUDirect Storage, against the double of libcufile."""

import ctypes
import os
import shutil

import numpy as np
import pytest

from tensorferry.compat import cufile
from tests.devices.files import contents, exercise
from tests.support import BIG, MiB, assert_same, doubles, marked, pattern

SIZE = 20 * MiB
BLOCK = 32 << 10


@pytest.fixture
def kind():
    return "cuda"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(pattern(SIZE).tobytes())
    return tmp_path / "data"


@pytest.fixture
def with_cufile(spawn, engine, path, double):
    """Makes a child that has the double, whose `site.count` asks it. `broken` is made to fail."""

    def load(site, broken):
        os.environ["CUFILE_DOUBLE_FAILS"] = str(broken)
        os.environ["CUFILE_ENV_PATH_JSON"] = str(settings)
        if not str(broken).startswith("module"):
            os.mkdir("/proc/driver/nvidia-fs")
            open("/proc/driver/nvidia-fs/version", "w").close()
        count = ctypes.CDLL(library).cufile_double_count
        site.count = lambda what: count(what.encode())

    def with_cufile(broken=None):
        comment = "" if broken == "module, with P2PDMA" else "// "
        settings.write_text(f'{{"properties": {{\n  {comment}"use_pci_p2pdma" : true\n}}}}')
        mount = 'mount -t tmpfs none /proc/driver && exec "$@"'
        child = spawn(launcher=["unshare", "--mount", "sh", "-c", mount, "sh"])
        child.call(load, broken)
        return child

    settings, headers = path.with_name("cufile.json"), doubles.cufile_include()
    if os.geteuid() != 0 or not shutil.which("unshare") or not os.path.isdir("/proc/driver"):
        pytest.skip("needs root, to stand in for a kernel module")
    if headers is None or "direct" in engine.open_file(path).passed_over:
        pytest.skip("needs cufile.h and a file system with direct I/O")
    includes = f"-I{headers}", f"-I{doubles.cuda_include()}"
    library = str(doubles.built("cufile.cpp", "libcufile.so.0", *includes))
    return with_cufile


def counts(child, *names):
    return child.call(lambda site: [site.count(name) for name in names])


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (None, None),
        ("module, with P2PDMA", None),
        ("module", "nvidia-fs is not loaded"),
        ("cuFileDriverOpen", "cuFileDriverOpen failed"),
        ("cuFileDriverGetProperties", "no storage here supports it"),
        ("cuFileHandleRegister", "cuFileHandleRegister failed"),
        ("cuFileRead", "cuFileRead failed"),
        ("cuFileWrite", "cuFileWrite failed"),
    ],
)
def test_it_is_used_where_it_works(with_cufile, path, broken, reason):
    child = with_cufile(broken)
    transport, passed_over = child.call(exercise, path, True)
    assert counts(child, "handles", "cuFileBufRegister") == [0, 0]
    if reason is None:
        assert (transport, passed_over.get("gpudirect")) == ("gpudirect+threads", None)
        assert counts(child, "bytes bounced")[0] > 4 * BIG
    else:
        assert transport.startswith("direct+")
        assert reason in passed_over["gpudirect"]


def shuffle_blocks(site, path):
    """Reads the file's blocks into a region in another order, and writes them back as they lie."""
    cache, order = site.blank(SIZE), np.random.default_rng(0).permutation(SIZE // BLOCK)
    shuffled = pattern(SIZE).reshape(-1, BLOCK)[order].ravel()
    with site.engine.open_file(path, "r+", direct=True) as file, site.engine.register(cache):
        file.read_blocks(cache, np.arange(len(order)) * BLOCK, order * BLOCK, BLOCK)
        site.expect(cache, shuffled)
        file.write(cache)
        assert_same(contents(path), shuffled)
        return file.transport


def test_a_region_is_registered_once_and_its_blocks_go_in_batches(with_cufile, path):
    child = with_cufile()
    assert child.call(shuffle_blocks, path) == "gpudirect+threads"
    assert counts(child, "cuFileBufRegister", "buffers") == [1, 0]
    assert counts(child, "bytes in place", "bytes bounced") == [2 * SIZE, 0]
    # Each of the threads may end on a batch that is not full.
    calls = sum(counts(child, "cuFileBatchIOSubmit", "cuFileRead", "cuFileWrite"))
    assert calls < SIZE // BLOCK / 4


@pytest.mark.parametrize(
    "broken",
    [
        "cuFileBufRegister",
        "cuFileBatchIOSetUp",
        "cuFileBatchIOSubmit",
        "cuFileBatchIOGetStatus",
        "batch requests",
    ],
)
def test_single_calls_take_over_from_a_registration_or_a_batch(with_cufile, path, broken):
    child = with_cufile(broken)
    assert child.call(shuffle_blocks, path) == "gpudirect+threads"
    assert counts(child, "cuFileBufRegister", "buffers") == [1, 0]
    assert sum(counts(child, "bytes in place", "bytes bounced")) == 2 * SIZE


@pytest.mark.parametrize("broken", [None, "cuFileRead"])
def test_a_read_may_pass_the_end_of_a_region(with_cufile, path, broken):
    def read(site):
        dst = site.blank(SIZE + MiB)
        with (
            site.engine.open_file(path, direct=True) as file,
            site.engine.register(dst[: 3 * MiB + 100]),
            site.engine.register(dst[MiB:]),
        ):
            file.read(dst[: 3 * MiB])
            site.expect(dst[: 3 * MiB], pattern(SIZE)[: 3 * MiB])
            assert file.read_some(dst) == SIZE
            site.expect(dst, np.concatenate([pattern(SIZE), marked(MiB)]))
            return "gpudirect" in file.passed_over

    assert with_cufile(broken).call(read) == (broken is not None)


@pytest.mark.parametrize("ending", ["buf_deregister", "driver_close"])
def test_the_drop_in_registers_its_buffers(with_cufile, path, ending):
    def read(site):
        description, dst = cufile.Descr(), site.blank(SIZE)
        description.type, description.handle.fd = 1, os.open(path, os.O_RDONLY | os.O_DIRECT)
        handle = cufile.handle_register(description.ptr)
        cufile.buf_register(dst.address, SIZE, 0)
        assert cufile.read(handle, dst.address, SIZE - MiB, 0, MiB) == SIZE - MiB
        site.expect(dst, np.concatenate([marked(MiB), pattern(SIZE)[:-MiB]]))
        assert site.count("buffers") == 1
        cufile.buf_deregister(dst.address) if ending == "buf_deregister" else cufile.driver_close()
        assert (site.count("buffers"), site.count("bytes in place")) == (0, SIZE - MiB)

    with_cufile().call(read)
