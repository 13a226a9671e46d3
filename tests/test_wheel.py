"""The wheel is whole. `test_end_to_end.py` runs the demo from it."""

import itertools
import subprocess
import sys
import tomllib
import zipfile

from packaging.requirements import Requirement

from tests.wheels import FOLDERS, ROOT, copy


def test_the_wheel_holds_every_module_recipe_and_template_and_nothing_else(wheel):
    wanted = {
        f"vitrail/{file.relative_to(ROOT)}"
        for folder in FOLDERS
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".html") and file.parent.name != "deploy"
    }
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == wanted | {f"vitrail/{file.name}" for file in (ROOT / "vitrail").glob("*.*")}


def test_a_git_url_gives_the_files_of_the_wheel(wheel, tmp_path):
    git = ["git", "-C", source := copy(tmp_path), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, f"git+{source.as_uri()}"], check=True, capture_output=True)
    with zipfile.ZipFile(wheel) as built, zipfile.ZipFile(tmp_path / wheel.name) as cloned:
        assert {each.filename: each.CRC for each in cloned.filelist} == {e.filename: e.CRC for e in built.filelist}


def test_compiled_speed_ups_are_required_only_where_they_have_wheels():
    last_with_wheel = {
        "turbojpeg": {("linux", "x86_64"): 13, ("darwin", "x86_64"): 13, ("darwin", "arm64"): 12},
        "cykooz.resizer": {("linux", "x86_64"): 14, ("darwin", "x86_64"): 14, ("darwin", "arm64"): 14},
    }
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    markers = {each.name: each.marker for each in map(Requirement, listed)}
    machines = [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "x86_64"), ("darwin", "arm64")]
    for name, (system, machine), minor in itertools.product(last_with_wheel, machines, range(11, 16)):
        place = {"sys_platform": system, "platform_machine": machine, "python_version": f"3.{minor}"}
        assert markers[name].evaluate(place) == (minor <= last_with_wheel[name].get((system, machine), 0)), place


def test_the_installed_command_has_its_recipes_and_leaves_a_users_model_py_alone(installed, tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit('shadowed')")
    subprocess.run([installed, "recipes", "transfer-pets"], cwd=tmp_path, check=True)
    schema_line, recipe = (tmp_path / "transfer-pets.yaml").read_text().split("\n", 1)
    assert (tmp_path / schema_line.partition("$schema=")[2]).exists()
    assert recipe == (ROOT / "jobs/recipes/transfer-pets.yaml").read_text()
    script = "import vitrail.model; print(vitrail.model.__file__)"
    found = subprocess.check_output([installed.with_name("python"), "-c", script], cwd=tmp_path, text=True)
    assert found.startswith(str(installed.parents[1]))
