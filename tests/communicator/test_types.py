import tomllib

from tests.support.commands import ROOT, run, succeeded


def test_mypy_knows_each_result_and_finds_mistakes():
    succeeded(run("-m", "mypy", "tests/communicator/typed_program.py"))


def test_the_package_ships_its_types():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    assert (ROOT / "topocomm/py.typed").exists()
    assert {"py.typed", "*.pyi"} <= set(patterns)
