"""What the tests of files on a device share."""

import numpy as np

from tests.support import BIG, SMALL, MiB, assert_same, marked, pattern


def contents(path):
    return np.fromfile(path, np.uint8)


def exercise(site, path, direct):
    """Returns the file's account of itself."""
    model = contents(path)
    with site.engine.open_file(path, "r+", direct=direct) as file:
        for seed, (offset, nbytes) in enumerate([(0, BIG), (4097, BIG), (1, SMALL), (8192, MiB)]):
            dst = site.blank(nbytes + 2)
            file.read(dst[1:-1], offset)
            site.expect(dst, np.concatenate([marked(1), model[offset:][:nbytes], marked(1)]))
            model[offset:][:nbytes] = pattern(nbytes, seed + 1)
            file.start_write(site.filled(nbytes, seed + 1), offset).wait()
        dst = site.blank(BIG)
        assert file.read_some(dst, len(model) - MiB - 5) == MiB + 5
        site.expect(dst, np.concatenate([model[-MiB - 5 :], marked(BIG - MiB - 5)]))

        matrix = site.blank(MiB).reshape(1024, 1024)
        site.expect(file.read(matrix.T), model[:MiB].reshape(1024, 1024))
        order = np.random.default_rng(0).permutation(256)
        file.read_blocks(dst, np.arange(256) * 16384, order * 16384, 16384)
        site.expect(dst[: 4 * MiB], model[: 4 * MiB].reshape(256, -1)[order].ravel())
        assert_same(contents(path), model)
        return file.transport, file.passed_over
