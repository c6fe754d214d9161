"""The import order of docs/contributing.md, and what `import hf_lowbit` loads."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def find_imported_components(component):
    """Yield the top-level modules and subpackages of hf_lowbit that `component` imports."""
    parent = ROOT if component in ("kernels", "model_patches") else ROOT / "hf_lowbit"
    for path in [*parent.glob(f"{component}.py"), *(parent / component).rglob("*.py")]:
        package = ".".join(["hf_lowbit", *path.relative_to(parent).parts[:-1]])
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{module}.{alias.name}".split(".") for alias in node.names]
                yield from (name[1] for name in names if name[0] == "hf_lowbit")


def test_each_component_imports_only_from_earlier_rows():
    section = (ROOT / "docs/contributing.md").read_text("utf-8").partition("| In `hf_lowbit` |")[2].partition("\n\n")[0]
    earlier_components = set()
    for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE):
        components = re.findall(r"`(\w+)`", cell)
        for component in components:
            assert set(find_imported_components(component)) <= earlier_components | {component}, component
        earlier_components.update(components)
    assert earlier_components == {path.stem for path in ROOT.glob("hf_lowbit/[a-z]*") if path.name != "py.typed"}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_import_defers_compilers_and_model_code():
    script = "import sys, hf_lowbit; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "hf_lowbit.quantizer" in modules
    assert not modules & {"numba", "triton", "torch._dynamo", "transformers.modeling_utils"}


def test_model_quantizes_with_broken_triton(tmp_path):
    (tmp_path / "triton.py").write_text("raise AttributeError('no attribute ops')")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import hf_lowbit
from transformers import GPT2Config, GPT2Model
model = GPT2Model(GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=64))
hf_lowbit.quantize(model, hf_lowbit.LowBitConfig(balance=False))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Triton is broken" in result.stderr
