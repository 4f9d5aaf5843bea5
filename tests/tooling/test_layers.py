"""The folders of native/ include each other in one direction, and Python has no import circle."""

import graphlib
import re
from pathlib import Path

import grimp
import pytest

NATIVE = Path(__file__).parents[2] / "native"
# A folder may include itself and the folders of earlier rows.
LAYERS = [
    ["base"],
    ["memory"],
    ["device"],
    ["wire"],
    ["net"],
    ["engine"],
    ["rma", "messaging", "storage", "collectives"],
    ["streams", "copy", "addressing"],
    ["python"],
]
LEVEL = {folder: level for level, row in enumerate(LAYERS) for folder in row}
PLUGINS = sorted(path for kind in ("streams", "copy") for path in (NATIVE / kind).iterdir())


def sources(folder):
    return {path: path.read_text() for path in folder.rglob("*.[ch]pp")}


def test_native_folders_include_only_those_below():
    wrong = []
    for path, text in sources(NATIVE).items():
        own = path.relative_to(NATIVE).parts[0]
        ceiling = LEVEL["engine"] if path.parent in PLUGINS else LEVEL[own]
        for included in map(Path, re.findall(r'#include "(.+)"', text)):
            if NATIVE / included.parent != path.parent and LEVEL[included.parts[0]] >= ceiling:
                wrong.append(f"{path.relative_to(NATIVE)} includes {included}")
    assert wrong == []


@pytest.mark.parametrize("folder", ["net", "engine", "rma", "messaging"])
def test_the_core_names_no_transport(folder):
    names = re.compile(rf"\b({'|'.join(path.name for path in PLUGINS)})\b", re.IGNORECASE)
    for path, text in sources(NATIVE / folder).items():
        code = re.sub(r"//.*", "", text)
        assert set(names.findall(code)) <= {"mapped"}, path  # That is also a plain word.


def test_python_modules_import_in_no_circle():
    graph = grimp.build_graph("tensorferry", exclude_type_checking_imports=True, cache_dir=None)
    # The graph lacks the compiled module, and takes an import of it for one of the package.
    imports = {
        name: graph.find_modules_directly_imported_by(name) - {"tensorferry"}
        for name in graph.modules
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)
