import pytest

from tests.support import run


@pytest.mark.full
@pytest.mark.parametrize(("faults", "verdict"), [((), "passed"), (("--fault", "corrupt:0-1"), "FAILED")])
def test_the_report_says_what_passed(tmp_path, faults, verdict):
    process = run(
        "-m", "tools.gpu_check", "--quick", "-o", tmp_path / "r.md", machine="dgx1-v100", flags=faults, timeout=550
    )
    report = (tmp_path / "r.md").read_text()
    assert process.returncode == bool(faults)
    assert f"## Correctness: {verdict}" in report
    assert f"## Against NCCL: {verdict}" in report
    assert "Virtual" in report
