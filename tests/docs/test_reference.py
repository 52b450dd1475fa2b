"""docs/reference.md lists what the code has, and the manual's links lead somewhere."""

import re

import pytest
import typer.main

import topocomm
from tests.support.commands import ROOT
from topocomm import cli, kv
from topocomm.kv import nn

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SECTIONS = dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))


def quoted(text):
    return set(re.findall(r"`([^`]+)`", text))


def rows(heading):
    return [line.split("|")[1:-1] for line in SECTIONS[heading].splitlines() if line.startswith("|")][2:]


def listed(heading):
    return {name for row in rows(heading) for name in quoted(row[0])}


@pytest.mark.parametrize("module", [topocomm, kv, nn], ids=lambda each: each.__name__)
def test_every_exported_name(module):
    assert listed(f"`{module.__name__}`") == set(module.__all__)


@pytest.mark.parametrize("name", ["Communicator", "ProcessCommunicator", "Work", "Topology", "KVStore"])
def test_every_public_member(name):
    members = {each for each in dir(getattr(kv, name, None) or getattr(topocomm, name)) if not each.startswith("_")}
    assert {each for heading in SECTIONS if name in quoted(heading) for each in listed(heading)} == members


def test_every_command_and_flag():
    shared, found = quoted(SECTIONS["Commands"].partition("|")[0]), {}
    for number, (name, _, flags) in enumerate(rows("Commands")):
        found[quoted(name).pop()] = quoted(flags) | (shared if number < 6 else set())
    assert found == {
        name: {max(each.opts, key=len) for each in command.params if each.opts[0].startswith("-")}
        for name, command in typer.main.get_command(cli.app).commands.items()
    }


def test_every_variable():
    source = "".join(each.read_text() for each in [ROOT / "_topocomm_autoload.py", *ROOT.glob("topocomm/**/*.py")])
    assert listed("Variables") == set(re.findall(r'"((?:TOPOCOMM|MXNET)(?:_[A-Z0-9]+)*)"', source))


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
