"""Draws the README's chart: `python -m benchmarks.chart > docs/headlines.svg`."""

import math
from html import escape
from typing import NamedTuple


class Headline(NamedTuple):
    job: str
    rival: str
    ratio: str  # As it stands on its page.
    page: str


HEADLINES = [
    Headline("64 B read, same host", "NIXL", "12", "benchmarks"),
    Headline("256 MiB read, same host", "ucxx", "1.9", "benchmarks"),
    Headline("4096 KV blocks, same host", "ucxx", "4.1", "benchmarks"),
    Headline("256 MiB read, tcp", "NIXL", "2.9", "benchmarks"),
    Headline("4096 KV blocks, tcp", "ucxx", "3.0", "benchmarks"),
    Headline("64 B message, same host", "ucxx", "3.6", "ucxx"),
    Headline("State dict between Ray actors", "NIXL", "5.3", "ray"),
    Headline("Loading GPT-2, file cached", "safetensors", "4.4", "storage"),
]

_ROW, _TOP, _LEFT, _BARS, _WIDTH = 26, 40, 230, 380, 760


def svg() -> str:
    height = _TOP + _ROW * len(HEADLINES) + 28
    scale = _BARS / math.ceil(max(float(each.ratio) for each in HEADLINES))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the rival named</text>',
    ]
    for row, (job, rival, ratio, _) in enumerate(HEADLINES):
        top, length = _TOP + row * _ROW, float(ratio) * scale
        lines += [
            f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{escape(job)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length:.0f}" height="19" fill="#2f6fb3"/>',
            f'<text x="{_LEFT + length + 6:.0f}" y="{top + 14}">{ratio}&#215; {rival}</text>',
        ]
    level = f"{_LEFT + scale:.0f}"
    lines += [
        f'<path d="M{level} {_TOP - 4}V{height - 26}" stroke="#1f2328" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">the rival</text>',
        "</svg>",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(svg())
