import subprocess
import sys
from pathlib import Path

import pytest

INFER_SCRIPT = Path(__file__).parents[2] / "tools" / "infer_pcd.py"


def test_command_prints_nothing_at_exit_with_triton_loaded():
    pytest.importorskip("triton")
    program = "import triton; from lidarpan.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert result.stderr == ""


@pytest.mark.parametrize(("argument", "expected_status"), [("--help", 0), ("--unknown", 2)])
def test_infer_runs_exit_handlers_once_and_keeps_its_status(argument, expected_status):
    program = "import atexit, lidarpan.cli; atexit.register(print, 'handler'); lidarpan.cli.run_program()"
    result = subprocess.run([sys.executable, "-c", program, "infer", argument], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("handler\n")) == (expected_status, 1)


def test_infer_keeps_the_exit_status_of_a_calling_program():
    program = (
        "import contextlib, runpy, sys\n"
        "with contextlib.suppress(SystemExit):\n"
        f"    runpy.run_path({str(INFER_SCRIPT)!r}, run_name='__main__')\n"
        "sys.exit(3)"
    )
    assert subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True).returncode == 3


@pytest.mark.parametrize("options", [["--allow-import", "plugin"], ["--allow-import=plugin"]])
def test_infer_flushes_the_open_files_of_imported_code(options, tmp_path):
    path = tmp_path / "log.txt"
    program = f"import lidarpan.cli; log = open({str(path)!r}, 'w'); log.write('entry'); lidarpan.cli.run_program()"
    subprocess.run([sys.executable, "-c", program, "infer", *options, "--help"], capture_output=True, check=True)
    assert path.read_text() == "entry"
