import os
import subprocess
import sys
from pathlib import Path

WITHOUT_THE_STACK = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "pydantic", "hypothesis"]))  # None makes an import fail
import tests.gpu.test_augmentation, tests.gpu.test_training
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def test_the_gpu_check_runs_on_a_cpu_with_no_ray_mlflow_pydantic_or_real_images(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_STACK, "--quick"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"VITRAIL_TEST_DATA": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines()[2:]]
    assert [row[4] for row in rows] == ["images/s", "ms", "images/s", "%"]
    assert all(float(row[2].replace(",", "")) > 0 for row in rows)
