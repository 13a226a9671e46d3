"""The command in a locale that has no accents."""

import subprocess
import sys

from PIL import Image

from tests.jobs.driver import environment, vitrail

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_names_with_accents_are_read_and_printed_as_in_any_locale(tmp_path):
    for number, name in enumerate(("café", "thé")):
        (folder := tmp_path / "données" / name).mkdir(parents=True)
        for shade in range(3):
            Image.new("RGB", (8, 8), (number, shade, 0)).save(folder / f"é{shade}.png")
    done = vitrail("pack", "données", "--dry-run", cwd=tmp_path, **ASCII)
    assert done.returncode == 0 and "café" in done.stdout, done.stderr
    done = vitrail("pack", "données", "--dry-run", cwd=tmp_path, PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and "caf\\xe9" in done.stdout, done.stderr


def test_a_program_in_such_a_locale_is_told_the_remedy(tmp_path):
    (tmp_path / "job.yaml").write_text("{name: j, datasets: {a: données}, stages: {s: {}}}", encoding="utf-8")
    command = [sys.executable, "-c", "import vitrail.jobs; vitrail.jobs.run('job.yaml')"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(**ASCII), capture_output=True, text=True)
    assert "UserError" in done.stderr and "Start Python with PYTHONUTF8=1" in done.stderr
