"""The shape of the package, its example and its manual."""

import doctest
import inspect
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import torch_hopper
from tests.support.imports import PACKAGE, imported, imported_names, reached

ROOT = Path(__file__).parent.parent
LAYERS = [
    "specs",
    "aot",
    "_torch_internals.py",
    "runtime",
    "reference",
    "ops",
    "autograd",
    "functional",
    "blocks",
    "graphs",
    "recognition",
    "nn",
    "optim",
    "integrations",
    "models",
    "migrations",
]
SOURCES = sorted(PACKAGE.rglob("*.py"))
WITHOUT_TORCH = "specs", "kernels", "aot"
"""The compile server and the wheel's build run them without torch."""
EXCEPTIONS = {"aot/worker.py": "kernels", "aot/kernel_list.py": "migrations"}


@pytest.mark.parametrize("layer", ["kernels", *LAYERS])
def test_imports_run_one_way(layer):
    allowed = ["specs", "kernels"] if layer == "kernels" else LAYERS[: LAYERS.index(layer) + 1]
    for source in (x for x in SOURCES if x.is_relative_to(PACKAGE / layer)):
        extra = EXCEPTIONS.get(str(source.relative_to(PACKAGE)))
        layers = {x.relative_to(PACKAGE).parts[0] for x in imported(source)}
        assert layers <= {*allowed, extra}, source
        libraries = {name[0] for name in imported_names(source)}
        assert "torch" not in libraries or layer not in WITHOUT_TORCH, source
        assert "cutlass" not in libraries or source.stem in ("dsl", "entry", "worker"), source


def test_every_folder_is_a_layer():
    found = {source.relative_to(PACKAGE).parts[0] for source in SOURCES}
    assert found <= {*LAYERS, "kernels", "__init__.py", "__main__.py"}


def test_no_files_import_each_other_in_a_circle():
    in_circles = [source for source in SOURCES if source in reached(imported(source))]
    assert [str(source.relative_to(PACKAGE)) for source in in_circles] == []


def test_one_module_holds_the_private_names_of_torch():
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _"
        r"|\._schema\b|\._destroy\b|threading\.local"
    )
    found = [
        path.name
        for path in (ROOT / "torch_hopper").rglob("*.py")
        if private.search(path.read_text())
    ]
    assert found == ["_torch_internals.py"]


@pytest.mark.parametrize("name", sorted(set(torch_hopper.__all__) - {"nn", "optim"}))
def test_a_public_function_has_a_real_signature_and_an_example_that_runs(device, name):
    function = getattr(torch_hopper, name)
    kinds = {parameter.kind.name for parameter in inspect.signature(function).parameters.values()}
    assert not kinds & {"VAR_POSITIONAL", "VAR_KEYWORD"}
    scope = {"torch": torch, "torch_hopper": torch_hopper, "device": device}
    (examples,) = doctest.DocTestFinder().find(function, globs=scope)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def test_importing_starts_neither_cuda_nor_the_compiler():
    program = "import sys, torch, torch_hopper;"
    program += "print(torch.cuda.is_initialized(), 'cutlass' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False False\n"


def losses(*arguments, launcher=()):
    script = str(ROOT / "examples/train.py")
    command = [script, "--size", "tiny", "--device", "cpu", "--steps", "20", *arguments]
    if launcher:
        output = subprocess.check_output([sys.executable, *launcher, *command], text=True)
    else:
        path = [str(ROOT / "examples"), *sys.path]
        with patch.multiple(sys, argv=command, path=path), redirect_stdout(StringIO()) as printed:
            runpy.run_path(script, run_name="__main__")
        output = printed.getvalue()
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_example_learns_as_pytorch_does():
    expected = losses("--ops", "torch")
    assert expected[1] < expected[0]
    assert losses() == pytest.approx(expected, rel=0.01)
    assert losses("--ops", "fp8") == pytest.approx(expected, rel=0.02)


def test_the_example_runs_under_torchrun():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    first, second = losses(launcher=launcher)
    assert second < first


def test_the_manuals_code_runs():
    """Each page has its own names. They share a process, as starting one takes longest."""
    topics = (
        "operators",
        "mixers",
        "convolution",
        "adamw",
        "muon",
        "masks",
        "optimize",
        "quantized",
        "integrations",
    )
    program = ""
    for page in ("README.md", *(f"docs/{topic}.md" for topic in topics)):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        assert blocks
        program += f"exec(compile({''.join(blocks)!r}, {page!r}, 'exec'), {{}})\n"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ci_finds_the_readmes_commands():
    readme, script = ((ROOT / name).read_text() for name in ("README.md", ".ci/run"))
    in_readme = re.findall(r"^# Install, and (\w+).*\npython3 -m venv ", readme, re.MULTILINE)
    assert in_readme == re.findall(r"^from_readme (\w+)", script, re.MULTILINE) == ["train", "test"]
