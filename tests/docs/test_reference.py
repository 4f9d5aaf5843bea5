"""The manual's links lead somewhere, and it names everything that is public."""

import importlib
import re
from pathlib import Path

import pytest

import tensorferry as ferry
from tensorferry import cli
from tensorferry.compat._vendor_names import DROP_INS
from tests.docs.pages import PAGES, anchors, links, names_in_code
from tests.support.outside import ROOT

SOURCE = ROOT / "src" / "tensorferry"
MANUAL = "\n".join(page.read_text() for page in PAGES)


def read(name):
    return (ROOT / "docs" / "reference" / name).read_text()


def sections(text):
    return dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", text, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target.read_text()))

    local = [link for link in links(page.read_text()) if "://" not in link]
    assert [link for link in local if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(sections(PAGES[0].read_text())["Documentation"])}
    assert set(PAGES[1:]) - listed == set()


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link for link in links(index.read_text())}
    assert set(PAGES[1:]) - listed == {index}


def test_the_reference_has_every_public_name():
    text = read("api.md")
    assert set(ferry.__all__) - names_in_code(text) - set(sections(text)) == set()


CLASSES = [
    name
    for name in ferry.__all__
    if isinstance(kind := getattr(ferry, name), type) and not issubclass(kind, Exception)
]


@pytest.mark.parametrize("name", CLASSES)
def test_the_reference_has_every_member_of_a_class(name):
    members = {member for member in dir(getattr(ferry, name)) if not member.startswith("_")}
    assert members - names_in_code(sections(read("api.md"))[name]) == set()


@pytest.mark.parametrize("package", [path.parent.name for path in SOURCE.glob("[!_]*/__init__.py")])
def test_the_manual_has_every_name_of_a_public_package(package):
    module = importlib.import_module(f"tensorferry.{package}")
    assert module.__name__ in read("api.md")
    assert set(getattr(module, "__all__", [])) - names_in_code(MANUAL) == set()


def test_the_manual_has_every_environment_variable():
    files = [*SOURCE.rglob("*.py"), *(ROOT / "native").rglob("*.?pp")]
    used = re.findall(r'"(TENSORFERRY_\w+)"', "".join(map(Path.read_text, files)))
    assert used
    assert set(used) - names_in_code(MANUAL) == set()


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_manual_has_every_option_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    options = set(re.findall(r"^  (--?[\w-]+)", capsys.readouterr().out, re.MULTILINE)) - {"-h"}
    assert options - names_in_code(sections(read("cli.md"))[command]) == set()


def test_the_manual_has_every_import_name_that_is_bound():
    assert [name for name in DROP_INS if f"`{name}`" not in read("cli.md")] == []


def test_the_source_has_every_message_that_troubleshooting_quotes():
    files = [
        *SOURCE.rglob("*.py"),
        *(ROOT / "native").rglob("*.?pp"),
        *(ROOT / "benchmarks").rglob("*.py"),
        ROOT / "scripts/loopback-only",
    ]
    # A long message is written as adjacent string literals.
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(map(Path.read_text, files)))
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`[^|]+`) \|", page, re.MULTILINE)
    messages = re.findall(r"`([^`]+)`", "".join(cells))
    assert messages
    assert [message for message in messages if message not in source] == []
