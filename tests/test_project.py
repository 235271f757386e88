"""The shape of the package, its example and its manual."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["specs", "aot", "reference", "ops", "autograd", "functional", "nn", "integrations"]


def imports_of(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = [*base, *(node.module or "").split(".")]
            yield from ([*filter(None, module), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", [*LAYERS, "kernels"])
def test_imports_run_one_way(layer):
    allowed = ["specs", "kernels"] if layer == "kernels" else LAYERS[: LAYERS.index(layer) + 1]
    for path in (ROOT / "torch_hopper" / layer).rglob("*.py"):
        for first, *rest in imports_of(path):
            assert first != "torch_hopper" or rest[0] in allowed, path
            assert first != "torch" or layer not in ("specs", "kernels", "aot"), path
            assert first != "cutlass" or layer == "kernels" or path.name == "worker.py", path


def test_importing_starts_neither_cuda_nor_the_compiler():
    program = "import sys, torch, torch_hopper;"
    program += "print(torch.cuda.is_initialized(), 'cutlass' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False False\n"


def losses(*arguments, launcher=()):
    options = ["--size", "tiny", "--device", "cpu", "--steps", "20", *arguments]
    output = subprocess.check_output(
        [sys.executable, *launcher, ROOT / "examples/train.py", *options], text=True
    )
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


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md", "docs/integrations.md"])
def test_the_manuals_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], check=True)
