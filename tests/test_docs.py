"""The README, the pages under docs/ and the examples run as they are written, and their links lead somewhere.

A page's blocks run in order, as one script in a process and a folder of its own. By default that folder holds a tiny
model under SmolLM2's name, which `from_pretrained` takes before the Hub's. The slow cases use the real one.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from hf_lowbit.cli import main
from tests.support.models import SMOLLM_REPO_ID, save_tiny_model
from tests.support.processes import find_free_port, run_in_new_process
from tests.support.third_party_checkpoints import save_third_party_checkpoint
from tests.support.tokenizer import save_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
EXAMPLES = {  # the libraries that each needs, and what it prints
    "deepspeed_autotp.py": (["deepspeed"], r"Rank 2 uses \d+ MiB: 'The capital of France is"),
    "diffusers_pipeline.py": (["diffusers"], r"MiB\. Quantized: "),
    "open_clip_tower.py": (["open_clip"], r"Cosine similarity to float: (0\.9|1)"),
    "qlora.py": (["peft", "trl"], r"train_loss"),
    "quickstart.py": ([], r"Paris"),
    "sentence_embeddings.py": (["sentence_transformers"], r"kitten"),
    "speculative.py": ([], r"(?s)def reverse.*def reverse"),
    "tensor_parallel.py": ([], r"Rank 2 uses \d+ MiB: 'The capital of France is"),
    "timm_vit.py": (["timm"], r"head +1000x192 +sym_int8"),
}


def extract_script(page):
    """Its Python blocks, and the `hf-lowbit` commands of its other blocks, on the lines where the page has them."""
    text = PAGES[page]
    lines = []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        for line in block[2].splitlines():
            is_command = block[1] != "python" and line.startswith("hf-lowbit ")
            lines.append(f"command({line!r})" if is_command else line if block[1] == "python" else "")
    return "\n".join(lines).rstrip()


def command(line):
    assert main(shlex.split(line, comments=True)[1:]) == 0


def run(folder, script, *arguments):
    os.chdir(folder)
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), {"command": command}, "__main__")


def with_each_model(names, text_of):
    real = [pytest.param(name, "real", marks=pytest.mark.slow) for name in names if SMOLLM_REPO_ID in text_of(name)]
    return pytest.mark.parametrize(("name", "model"), [*((name, "tiny") for name in names), *real])


@pytest.fixture
def folder(tmp_path, model):
    if model == "tiny":
        save_tiny_model(tmp_path / SMOLLM_REPO_ID, tie_word_embeddings=True, max_position_embeddings=1024)
        save_tokenizer(tmp_path / SMOLLM_REPO_ID, eos_token="w2", pad_token="w0")
    save_third_party_checkpoint(tmp_path / "path/to/gptq-model")
    return tmp_path


@with_each_model([page for page in PAGES if extract_script(page)], extract_script)
def test_a_page(name, folder):
    (script := folder / Path(name).name).write_text(extract_script(name), "utf-8")
    run_in_new_process(run, folder, script)


@pytest.mark.parametrize("model", ["tiny"])
@pytest.mark.parametrize("name", ["quickstart.py", "speculative.py"])
def test_an_example_on_a_tiny_model(name, folder):
    run_in_new_process(run, folder, ROOT / "examples" / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_an_example(name, tmp_path):
    script = ROOT / "examples" / name
    (libraries, expected) = EXAMPLES[name]
    if missing := [library for library in libraries if not find_spec(library)]:
        pytest.skip(f"needs {', '.join(missing)}")
    ranks = re.search(r"torchrun (--nproc-per-node \d+)", script.read_text("utf-8"))
    launcher = ["-m", "torch.distributed.run", *ranks[1].split(), f"--master-port={find_free_port()}"] if ranks else []
    arguments = [ROOT / "docs/usage.md", "out"] if name == "qlora.py" else []
    output = subprocess.check_output([sys.executable, *launcher, script, *arguments], cwd=tmp_path, text=True)
    assert re.search(expected, output), output


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", PAGES[page]))
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{path}#{anchor}".rstrip("#"))
    assert not broken
