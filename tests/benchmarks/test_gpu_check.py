import json
import subprocess
import sys

import pytest
import typer

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check.runner import ROOT, Part


def test_reduced_check_passes_on_cpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--timeout-s", "1800"]
    result = subprocess.run([*command, "--report", tmp_path / "report.json"], cwd=ROOT, capture_output=True, text=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert result.returncode == 0, [part for part in report["parts"] if part["status"] != "passed"]
    assert report["versions"]["torch"]
    results = {part["name"]: part["result"] for part in report["parts"]}
    assert [row["label_agreement"] for row in results["CPU comparison"]] == [1, 1]
    assert len(results["training"]["losses"]) == 1
    for suite in gpu_check.SUITES:
        assert len(results[suite]) == 2
        assert all(any("lidarpan::" in entry["name"] for entry in row["kernels"]) for row in results[suite])


def test_failure_and_timeout_are_reported_and_stop_no_other_part(tmp_path, monkeypatch):
    def build_part(name, program, timeout_s=60):
        return Part(name, [sys.executable, "-c", program], timeout_s)

    concurrent = [build_part("crash", "1 / 0"), build_part("hang", "import time; time.sleep(600)", timeout_s=0.5)]
    monkeypatch.setattr(gpu_check, "_build_parts", lambda *arguments: (concurrent, [build_part("last", "print(42)")]))
    with pytest.raises(typer.Exit) as exit_info:
        gpu_check.main(report_path=tmp_path / "report.json", device="cpu")
    assert exit_info.value.exit_code == 1
    crash, hang, last = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert (crash["status"], hang["status"], last["status"]) == ("failed", "timed out", "passed")
    assert "ZeroDivisionError" in crash["output"]
    assert last["output"] == "42\n"
