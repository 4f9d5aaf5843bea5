import json
import os

import numpy as np
import pytest

from benchmarks.engine import __main__ as command
from benchmarks.engine.contestants import CONTESTANTS
from benchmarks.engine.results import Result
from benchmarks.engine.targets import cost_checks, speed_checks
from benchmarks.engine.workloads import BATCH, BLOCK_BYTES, MIB, REGION_BYTES


def result_of(name, seconds=None, **fields):
    (contestant,) = (each for each in CONTESTANTS if each.name == name)
    return Result(contestant, seconds=seconds or {}, **fields)


def test_a_batch_has_no_adjacent_blocks():
    for blocks in BATCH.block_numbers(REGION_BYTES):
        assert len(blocks) == 4096
        assert np.diff(np.sort(blocks)).min() >= 2
        assert blocks.min() >= 0
        assert blocks.max() < REGION_BYTES // BLOCK_BYTES


def test_each_row_is_compared_with_the_best_peer_that_does_the_same_work():
    local, tcp = speed_checks(
        [
            result_of("ferry-numpy", {"64B": [1, 2, 9]}),
            result_of("ferry-tcp", {"64B": [20]}),
            result_of("nixl-local", {"64B": [8, 6, 5], "64B-reposted": [1]}),
            result_of("ucxx-tcp-polling", {"64B": [1]}),
            result_of("nixl-tcp", {"64B": [40]}),
            result_of("mooncake-tcp", {"64B": [30]}),
        ]
    )
    assert (local.against, local.value, local.met, local.of_best_rounds) == ("NIXL", 3, True, 5)
    assert (tcp.against, tcp.value, tcp.met) == ("Mooncake, tcp", 1.5, False)


def test_costs_are_judged_in_the_right_direction():
    result = result_of(
        "ferry-tcp",
        {"256MiB": [1], "256MiB-write": [2], "blocks": [9], "blocks-write": [10]},
        added_memory={
            "256MiB": [0, MIB],
            "256MiB-write": [0, 0],
            "2GiB": [0, 0],
            "2GiB-write": [32 * MIB, 0],
        },
        scaling_seconds={"blocks": [1], "tenfold-blocks": [13]},
    )
    verdicts = [(check.value, check.met) for check in cost_checks([result])]
    assert verdicts == [(0.5, False), (0.9, True), (1, True), (32, False), (13, False)]


def test_peers_are_refused_where_others_could_reach_them(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(command.peers, "outside_interfaces", lambda: ["eth0"])
    with pytest.raises(SystemExit):
        command.main(["--contestants", "nixl", "--peer-python", str(tmp_path / "absent")])
    assert "eth0" in capsys.readouterr().err


def test_a_missing_peer_is_reported(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(command.peers, "outside_interfaces", list)
    assert command.main(["--contestants", "nixl", "--peer-python", str(tmp_path / "absent")]) == 1
    assert "NIXL: cannot run" in capsys.readouterr().out


def test_a_short_run_of_tensorferry_alone(capsys, tmp_path):
    output = tmp_path / "results.json"
    arguments = "--contestants ferry --workloads 64B blocks-write --rounds 1 --duration 0"
    assert command.main([*arguments.split(), "--json", str(output)]) == 0
    assert "tensorferry, engine.empty (mapped)" in capsys.readouterr().out
    contestants = json.loads(output.read_text())["contestants"]
    assert contestants["ferry-tcp"]["transport"] == "tcp"
    for contestant in contestants.values():
        assert list(contestant["workloads"]) == ["64B", "blocks-write"]


def test_between_two_hosts_only_the_default_is_encrypted_and_compared_with_the_loop(tmp_path):
    if os.geteuid() != 0 or not os.path.exists("/usr/include/openssl/ssl.h"):
        pytest.skip("needs root, and OpenSSL's headers: install libssl-dev")
    output = tmp_path / "results.json"
    arguments = "--two-hosts -c ferry openssl -w 256MiB -r 1 --duration 0 --json"
    assert command.main([*arguments.split(), str(output)]) == 0
    results = json.loads(output.read_text())
    assert results["contestants"]["ferry-encrypt"]["transport"] == "tcp in TLS"
    assert results["contestants"]["ferry-authenticate"]["transport"] == "tcp"
    assert [check["against"] for check in results["checks"]] == ["a C loop over OpenSSL"]
