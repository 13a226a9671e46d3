"""The wheel is whole. `test_end_to_end.py` runs the demo from it."""

import subprocess
import zipfile

from tests.wheels import FOLDERS, ROOT


def test_the_wheel_holds_every_module_recipe_and_template_and_nothing_else(wheel):
    wanted = {
        f"vitrail/{file.relative_to(ROOT)}"
        for folder in FOLDERS
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".html") and file.parent.name != "deploy"
    }
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == wanted | {"vitrail/__init__.py", "vitrail/py.typed"}


def test_the_installed_command_has_its_recipes_and_leaves_a_users_model_py_alone(installed, tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit('shadowed')")
    subprocess.run([installed, "recipes", "transfer-pets"], cwd=tmp_path, check=True)
    assert (tmp_path / "transfer-pets.yaml").read_text() == (ROOT / "jobs/recipes/transfer-pets.yaml").read_text()
    script = "import vitrail.model; print(vitrail.model.__file__)"
    found = subprocess.check_output([installed.with_name("python"), "-c", script], cwd=tmp_path, text=True)
    assert found.startswith(str(installed.parents[1]))
