"""The project builds, installs and imports from a clone, whether or not Git checked out its symbolic links as links."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED_PACKAGES = ("kernels", "model_patches")
# Run with `-I -S`, so that the only hf_lowbit visible to `find_spec` is the one in `sys.argv[1]`.
IMPORT_SCRIPT = """
import importlib.util, site, sys

site.addsitedir(sys.argv[1])
spec = importlib.util.find_spec("hf_lowbit")
print([name for name in ("kernels", "model_patches", "tests") if importlib.util.find_spec(name)])
sys.path += sys.argv[2:]
sys.modules["hf_lowbit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["hf_lowbit"])
from hf_lowbit import model_patches
from hf_lowbit.kernels import ops

print(ops.__file__, model_patches.__file__, sep="\\n")
"""


def make_clone(directory, has_symlinks):
    """Copy the build inputs to `directory`, as Git checks them out with `core.symlinks=has_symlinks`."""
    for name in ("hf_lowbit", *LINKED_PACKAGES):
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    for name in LINKED_PACKAGES:
        link = directory / "hf_lowbit" / name
        link.unlink()
        if has_symlinks:
            link.symlink_to(f"../{name}", target_is_directory=True)
        else:
            link.write_text(f"../{name}")
    return directory


def run_pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-requires-python"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


@pytest.mark.parametrize("has_symlinks", [False] if os.name == "nt" else [False, True])
def test_wheel_contains_exactly_the_source_files(tmp_path, has_symlinks):
    clone = make_clone(tmp_path / "clone", has_symlinks)
    (clone / "kernels/unlisted_package").mkdir()
    (clone / "kernels/unlisted_package/__init__.py").touch()
    expected_names = {
        (Path("hf_lowbit") / path.relative_to(clone / "hf_lowbit" if name == "hf_lowbit" else clone)).as_posix()
        for name in ("hf_lowbit", *LINKED_PACKAGES)
        for path in (clone / name).rglob("*")
        if path.is_file() and path.suffix
    }
    run_pip("wheel", "--wheel-dir", tmp_path, clone)
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        names = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert sorted(names) == sorted(expected_names)
    assert {"hf_lowbit/py.typed", "hf_lowbit/kernels/ops.py"} <= expected_names


def test_editable_install_imports_without_symlinks(tmp_path):
    clone = make_clone(tmp_path / "clone", has_symlinks=False)
    run_pip("install", "--target", tmp_path / "site", "--editable", clone)
    dependency_paths = [path for path in sys.path if path and Path(path).resolve() != ROOT.resolve()]
    options = ["-I", "-S", *(["-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else [])]
    command = [sys.executable, *options, "-c", IMPORT_SCRIPT, tmp_path / "site", *dependency_paths]
    top_level_names, *module_paths = subprocess.check_output(command, text=True).splitlines()
    assert top_level_names == "[]"
    assert module_paths == [str(clone / "kernels/ops.py"), str(clone / "model_patches/__init__.py")]


def test_checkout_does_not_shadow_the_pypi_kernels_package(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").touch()
    spec = PathFinder.find_spec("kernels", [str(ROOT), str(tmp_path)])
    assert spec.origin == str(tmp_path / "kernels/__init__.py")


def test_ci_runs_the_readme_test_command():
    assert 'pip install -e ".[test]" && .venv/bin/pytest\n' in (ROOT / "README.md").read_text("utf-8")
    ci_lines = (ROOT / ".ci/run").read_text("utf-8").splitlines()
    assert [line for line in ci_lines if "pytest" in line] == ["pytest"]
