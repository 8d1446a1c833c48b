import os
import subprocess
import sys

CALLER = """
from lidarpan_callee import number
from lidarpan_ops.jit import jit

@jit()
def twice():
    return 2 * number()
"""


def test_loading_the_cached_alignment_kernels_does_not_import_scipy():
    program = """
import sys, numpy as np, lidarpan.inference.ground as ground
x, y = np.random.default_rng(0).uniform(-20, 20, (2, 5000))
ground.load_compiled_kernels().compute_weiszfeld_step(x, y, 0.0, 0.0)
print(round(ground.estimate_sensor_pose(np.float32([x, y, 0 * x - 2]).T).height, 3), "scipy.linalg" in sys.modules)
"""
    for _ in range(2):  # the first process may have to compile
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
        if "Compiling kernels" not in result.stderr:
            break
    assert result.stdout == "2.0 False\n"


def test_cache_is_invalidated_when_imported_callee_changes(tmp_path):
    def run_caller(value):
        callee_source = f"from lidarpan_ops.jit import jit\n@jit()\ndef number():\n    return {value}\n"
        if value:
            (tmp_path / "lidarpan_callee.py").write_text(callee_source)
        command = [sys.executable, "-B", "-c", "import lidarpan_caller; print(lidarpan_caller.twice())"]
        environment = os.environ | {"LIDARPAN_CACHE": str(tmp_path / "cache")}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        return int(result.stdout), result.stderr.count("Compiling kernels")

    (tmp_path / "lidarpan_caller.py").write_text(CALLER)
    assert [run_caller(1), run_caller(None), run_caller(5)] == [(2, 1), (2, 0), (10, 1)]
