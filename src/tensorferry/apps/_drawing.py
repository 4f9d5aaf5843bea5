"""Draws an application as an animated SVG: tiles, their kernels, and the data between them."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree import ElementTree

from tensorferry.apps._formats.graph import Graph, Tile
from tensorferry.apps._formats.handoff import Handoff

_ROWS = 6
_MARGIN, _TITLE_HEIGHT, _GAP, _LANE, _LINE = 20, 40, 14, 22, 17
# Text is monospaced, so its width is known without a font file.
_CHARACTER_WIDTH = 7.3
_TILE_STYLES = [("interface", "#fdebd0"), ("memory", "#d5f5e3"), ("compute", "#d6eaf8")]
_UNUSED_FILL, _INK, _FAINT_INK = "#f4f4f4", "#1c2833", "#707b7c"
_FLOW_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#7b3294", "#56b4e9"]


class Flow(NamedTuple):
    source: Tile
    sinks: tuple[Tile, ...]
    label: str


@dataclass
class Diagram:
    title: str
    labels: defaultdict[Tile, list[str]] = field(default_factory=lambda: defaultdict(list))
    flows: list[Flow] = field(default_factory=list)


def diagram_of_graph(title: str, graph: Graph) -> Diagram:
    diagram = Diagram(title)
    for tile in graph.cores:
        diagram.labels[tile] += dict.fromkeys(call.kernel for call in graph.calls(tile))
    for link in graph.links:
        verb = "split" if len(link.targets) > 1 else "join" if len(link.sources) > 1 else "forward"
        whole = link.targets[0] if verb == "join" else link.sources[0]
        diagram.labels[link.tile].append(f"{verb} {whole}")
    for channel in graph.channels():
        direction = "from host" if channel.to_array else "to host"
        diagram.labels[Tile(channel.column, 0)].append(f"{direction}, channel {channel.number}")
    for fifo in graph.fifos.values():
        if sinks := tuple(tile for tile in fifo.consumers if tile != fifo.producer):
            label = f"{fifo.name}, {fifo.element.nbytes} bytes"
            diagram.flows.append(Flow(fifo.producer, sinks, label))
    return diagram


def diagram_of_handoff(handoff: Handoff) -> Diagram:
    diagram = Diagram(handoff.application)
    for kernel in handoff.kernels:
        diagram.labels[kernel.tile].append(kernel.name)
    for source, sink in handoff.connections:
        diagram.flows.append(Flow(source.tile, (sink.tile,), f"{source.name} to {sink.name}"))
    return diagram


def render_svg(diagram: Diagram) -> str:
    return _Canvas(diagram).render()


def _text_width(lines: list[str]) -> int:
    return round(_CHARACTER_WIDTH * max(map(len, lines), default=0))


class _Canvas:
    """Tiles are stacked with the interface at the bottom. Each flow has a lane to their right."""

    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        self._svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._ends: defaultdict[Tile, list[int]] = defaultdict(list)
        for index, flow in enumerate(diagram.flows):
            for tile in (flow.source, *flow.sinks):
                self._ends[tile].append(index)
        labels = [label for lines in diagram.labels.values() for label in lines]
        self._tile_width = max(190, _text_width(labels) + 24)
        column = {Tile(0, row) for row in range(_ROWS)}
        self._tops: dict[Tile, int] = {}
        self._bottom = _MARGIN + _TITLE_HEIGHT
        for tile in sorted(column | {*diagram.labels, *self._ends}, key=lambda t: (t.col, -t.row)):
            self._tops[tile] = self._bottom
            self._bottom += self._height(tile) + _GAP

    def _height(self, tile: Tile) -> int:
        for_text = 32 + _LINE * len(self._diagram.labels.get(tile, ()))
        return max(for_text, 12 * (len(self._ends[tile]) + 1))

    def _add(
        self, tag: str, parent: ElementTree.Element | None = None, **attributes: object
    ) -> ElementTree.Element:
        spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        return ElementTree.SubElement(self._svg if parent is None else parent, tag, spelled)

    def _text(self, x: int, y: int, text: str, fill: str = _INK, size: int = 12) -> None:
        self._add("text", x=x, y=y, fill=fill, font_family="monospace", font_size=size).text = text

    def render(self) -> str:
        flows = self._diagram.flows
        self._add("rect", width="100%", height="100%", fill="white")
        self._text(_MARGIN, _MARGIN + 18, self._diagram.title, size=18)
        for tile in self._tops:
            self._draw_tile(tile)
        key_left = _MARGIN + self._tile_width + _LANE * (len(flows) + 2)
        key_top = _MARGIN + _TITLE_HEIGHT + 12
        self._text(key_left, key_top, "Data movement" if flows else "", _FAINT_INK)
        for index, flow in enumerate(flows):
            colour = _FLOW_COLOURS[index % len(_FLOW_COLOURS)]
            self._draw_flow(index, flow, colour)
            y = key_top + (index + 1) * (_LINE + 3)
            self._add("circle", cx=key_left + 5, cy=y - 4, r=5, fill=colour)
            self._text(key_left + 16, y, f"{index + 1}. {flow.label}")
        key_width = 60 + _text_width([flow.label for flow in flows])
        title_width = _text_width([self._diagram.title]) * 3 // 2
        width = max(key_left + key_width, title_width + _MARGIN) + _MARGIN
        height = max(self._bottom, key_top + (len(flows) + 1) * (_LINE + 3)) + _MARGIN
        self._svg.attrib.update(
            width=str(width), height=str(height), viewBox=f"0 0 {width} {height}"
        )
        return ElementTree.tostring(self._svg, encoding="unicode")

    def _draw_tile(self, tile: Tile) -> None:
        top, labels = self._tops[tile], self._diagram.labels.get(tile, [])
        kind, fill = _TILE_STYLES[max(0, min(tile.row, 2))]
        box = {"x": _MARGIN, "y": top, "width": self._tile_width, "height": self._height(tile)}
        used = labels or self._ends[tile]
        self._add("rect", None, **box, rx=6, fill=fill if used else _UNUSED_FILL, stroke=_FAINT_INK)
        self._text(_MARGIN + 10, top + 19, f"{kind} {tile}", _FAINT_INK)
        for line, label in enumerate(labels, start=1):
            self._text(_MARGIN + 10, top + 20 + line * _LINE, label)

    def _port_y(self, tile: Tile, index: int) -> int:
        ends = self._ends[tile]
        return self._tops[tile] + self._height(tile) * (ends.index(index) + 1) // (len(ends) + 1)

    def _draw_flow(self, index: int, flow: Flow, colour: str) -> None:
        edge = _MARGIN + self._tile_width
        lane, start = edge + _LANE * (index + 1), self._port_y(flow.source, index)
        self._text(lane + 3, start + 4, str(index + 1), colour, size=10)
        for sink in flow.sinks:
            end = self._port_y(sink, index)
            route = f"M{edge},{start} H{lane} V{end} H{edge + 8}"
            self._add("path", d=route, fill="none", stroke=colour, stroke_width=2)
            self._add("path", d=f"M{edge},{end} l9,-5 v10 z", fill=colour)
            # The dot waits at the source in viewers that do not animate.
            dot = self._add("circle", cx=edge, cy=start, r=4, fill=colour)
            motion = f"M0,0 H{lane - edge} V{end - start} H0"
            self._add("animateMotion", dot, path=motion, dur="2s", repeatCount="indefinite")
