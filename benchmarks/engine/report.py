"""A run's results as Markdown and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from benchmarks.engine.results import Result
from benchmarks.engine.targets import Check, cost_checks, speed_checks
from benchmarks.engine.workloads import READS, SMALL, SMALL_REPOSTED, WRITES, Workload
from benchmarks.harness import machine
from benchmarks.harness.tables import figure, markdown_table


def as_markdown(results: Sequence[Result], rounds: int) -> str:
    return "\n\n".join(_paragraphs(results, rounds))


def as_json(results: Sequence[Result], rounds: int) -> dict[str, Any]:
    checks = [*speed_checks(results), *cost_checks(results)]
    return {
        "machine": machine.describe(),
        "rounds": rounds,
        "contestants": {result.contestant.name: _result_as_json(result) for result in results},
        "checks": [{**asdict(check), "met": check.met} for check in checks],
    }


def _paragraphs(results: Sequence[Result], rounds: int) -> Iterator[str]:
    versions = {each.contestant.library: each.version for each in results if each.version}
    libraries = [f"{library} {version}" for library, version in versions.items()]
    yield f"{', '.join([machine.describe(), *libraries])}."

    timed = [result for result in results if result.seconds]
    if timed:
        yield "## Figures"
        yield f"Medians of {rounds} alternating round{'s' * (rounds > 1)}, with the bytes verified."
        yield _figures(timed)
    if any(result.contestant.library == "ucxx" for result in timed):
        yield (
            "ucxx is two-sided: its contiguous figures are half a round trip. "
            "Figures in brackets are not new reads, and are left out of the ratios."
        )

    failed = [result for result in results if result.failure]
    if speeds := list(speed_checks(results)):
        yield "## Times as fast as the best peer"
        if any(result.contestant.is_peer for result in failed):
            yield "Incomplete: a peer was not measured, and it might have been the best."
        yield markdown_table(
            ["", "workload", "best peer", "ratio", "target", "result", "ratio of best rounds"],
            map(_speed_row, speeds),
        )
    if costs := list(cost_checks(results)):
        yield "## Writes, memory and scaling"
        yield markdown_table(
            ["", "measure", "value", "target", "result"],
            ([each.contestant, each.measure, *_verdict(each)] for each in costs),
        )
    if failed:
        yield "## Not measured"
        yield "\n".join(f"- {result.contestant.title}: {result.failure}" for result in failed)


def _figures(results: Sequence[Result]) -> str:
    columns = [
        workload
        for workload in READS + WRITES
        if any(workload.name in result.seconds for result in results)
    ]
    rows = []
    for result in results:
        title = result.contestant.title
        transport = "" if result.contestant.over_tcp else result.transport
        label = f"{title} ({transport})" if transport else title
        rows.append([label, *(_cell(result, workload) for workload in columns)])
        if (reposted := result.median(SMALL_REPOSTED)) is not None:
            cells = [f"[{_speed(SMALL, reposted)}]" if each == SMALL else "" for each in columns]
            rows.append([f"{title}, one request posted again", *cells])
    header = [f"{each.title} ({'µs' if each == SMALL else 'GB/s'})" for each in columns]
    return markdown_table(["", *header], rows)


def _cell(result: Result, workload: Workload) -> str:
    seconds = result.median(workload)
    if seconds is None:
        return ""
    speed = _speed(workload, seconds)
    return f"[{speed}]" if workload in result.contestant.not_comparable else speed


def _speed(workload: Workload, seconds: float) -> str:
    return figure(seconds * 1e6 if workload == SMALL else workload.nbytes / seconds / 1e9)


def _speed_row(check: Check) -> list[str]:
    names = [check.contestant, check.measure, str(check.against)]
    return [*names, *_verdict(check), f"{check.of_best_rounds:.2f}"]


def _verdict(check: Check) -> list[str]:
    target = f"{check.relation} {check.target:g}"
    return [f"{check.value:.2f}", target, "met" if check.met else "missed"]


def _result_as_json(result: Result) -> dict[str, Any]:
    return {
        "version": result.version,
        "settings": dict(result.contestant.settings),
        "transport": result.transport,
        "failure": result.failure,
        "workloads": {
            workload.name: {
                "bytes": workload.nbytes,
                "median_seconds": result.median(workload),
                "seconds_by_round": result.seconds[workload.name],
            }
            for workload in result.contestant.workloads
            if workload.name in result.seconds
        },
        "scaling_seconds_by_round": result.scaling_seconds,
        "added_private_bytes": {
            name: {"owner": owner, "initiator": initiator}
            for name, (owner, initiator) in result.added_memory.items()
        },
    }
