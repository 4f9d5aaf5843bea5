import shutil

import pytest

import tensorferry as ferry
from benchmarks.storage.__main__ import main
from benchmarks.storage.targets import Target
from tests.support import MiB, pattern


def test_a_small_run_of_files_is_compared_with_fio(capsys, engine, tmp_path):
    with engine.open_file(tmp_path / "trial", "w") as file:
        if file.passed_over or not shutil.which("fio"):
            pytest.skip("needs fio, io_uring and direct I/O in the temporary folder")
    arguments = ["-w", "random", "write", "-r", "1", "--mebibytes", "32"]
    assert main([*arguments, "--directory", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "direct+io_uring" in out and "cuFile batches / fio, tuned" in out


def test_a_small_checkpoint_is_loaded_and_verified(capsys, tmp_path):
    path = tmp_path / "model.safetensors"
    ferry.save({"w": pattern(8 * MiB)}, path)
    assert main(["-w", "load", "-r", "1", "--alone", "--checkpoint", str(path)]) == 0
    assert "load: peak memory / file" in capsys.readouterr().out


def test_a_target_is_judged_in_its_direction():
    assert Target("speed", 4.1, 4).met and not Target("memory", 1.2, 1.1, at_most=True).met
