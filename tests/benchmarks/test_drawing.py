"""The chart shows what the benchmarks' files say, and nothing else."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.engine.report import as_json
from tests.benchmarks.test_engine_benchmark import result_of


@pytest.fixture
def draw(tmp_path, capsys):
    """Gives each bar's job, its label, and its length over that of the rival's line."""

    def draw(**runs):
        for name, run in runs.items():
            (tmp_path / name).write_text(json.dumps(run))
        chart.main([f"--{name}={tmp_path / name}" for name in runs])
        _, _, *parts, _, rival = ElementTree.fromstring(capsys.readouterr().out)
        return [
            (
                job.text,
                label.text,
                int(bar.get("width")) / (int(rival.get("x")) - int(bar.get("x"))),
            )
            for job, bar, label in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        ]

    return draw


def bar(job, label):
    ratio, rival = label.split(" ", 1)
    return job, f"{ratio}\N{MULTIPLICATION SIGN} {rival}", pytest.approx(float(ratio), rel=0.03)


def engine_run(seconds, *others):
    ours = result_of("ferry-empty", {"64B": [seconds], "256MiB": [1]})
    return as_json([ours, result_of("nixl-local", {"64B": [12]}), *others], rounds=1)


@pytest.mark.parametrize(("seconds", "label"), [(1, "12 NIXL"), (24, "0.50 NIXL")])
def test_a_bar_follows_the_measurement_and_needs_a_rival(draw, seconds, label):
    assert draw(engine=engine_run(seconds)) == [bar("64 B read, same host", label)]


def test_messages_are_compared_with_the_best_ucxx_on_the_same_host(draw):
    times = {"ferry-local": 2, "ucxx-local-blocking": 9, "ucxx-local-polling": 6, "ucxx-tcp": 1}
    run = {"median_seconds": {name: {"64B": time} for name, time in times.items()}}
    assert draw(messaging=run) == [bar("64 B message, same host", "3.0 ucxx")]


def test_ray_is_compared_with_the_best_rival_whose_tensors_are_safe_to_change(draw):
    from benchmarks.ray_transport.contestants import CONTESTS
    from benchmarks.ray_transport.measure import Duel

    (ours,), rivals = CONTESTS[0].ours, CONTESTS[0].rivals
    times = {"store": 20, "nixl": 5, "zero-copy": 1}
    duels = [asdict(Duel("state-dict", ours, rivals[name], 1, t)) for name, t in times.items()]
    assert draw(ray={"duels": duels}) == [bar("State dict between Ray actors", "5.0 NIXL")]


def test_loading_is_compared_with_the_best_loader(draw):
    from benchmarks.storage.checkpoints import OURS, PEERS, _speedups

    times = {OURS: 2, PEERS[0]: 8, PEERS[2]: 9}
    medians = {(each, state): t for each, t in times.items() for state in ("cached", "evicted")}
    run = {"checkpoint": "GPT-2", "checks": list(map(asdict, _speedups(medians, list(times))))}
    assert draw(storage=run) == [bar("Loading GPT-2, file cached", "4.0 safetensors")]


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({}, "nothing to draw"),
        ({"ray": engine_run(1)}, "is not the output of the ray benchmark"),
        ({"engine": engine_run(1, result_of("nixl-tcp", failure="gone"))}, "not measure nixl-tcp"),
    ],
)
def test_a_missing_mistaken_or_incomplete_run_is_refused(draw, capsys, runs, message):
    with pytest.raises(SystemExit):
        draw(**runs)
    assert message in capsys.readouterr().err
