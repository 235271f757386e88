"""Whether the loss with our kernels and AdamW, and in fp8, follows PyTorch's.

    python benchmarks/convergence.py [--steps 1000]

It runs examples/finetune.py three times side by side, on the same weights and batches. The text is
the source of Python's standard library, which is long enough that no batch comes twice.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/finetune.py"
WIDTH, BYTES_PER_STEP, STEPS_PER_LOG, ROWS = 1024, 8 * 1024, 10, 10
KERNELS = {"torch": (), "hopper": ("adamw_update",), "fp8": ("adamw_update", "float8_e4m3fn")}
"""What each run must have launched. `optimize` takes fp8 only where that is faster."""
TOLERANCE = 0.02
"""Of the mean loss over the last tenth of the steps."""


def standard_library(size: int) -> str:
    root, text = Path(sysconfig.get_path("stdlib")), ""
    folders = [x for x in sorted(root.iterdir()) if x.is_dir() and not x.name.endswith("-packages")]
    for path in (
        *sorted(root.glob("*.py")),
        *(x for y in folders for x in sorted(y.rglob("*.py"))),
    ):
        text += path.read_text("utf-8", "ignore") if len(text) < size else ""
    return text[:size]


def losses_of(folder: Path, steps: int, ops: str) -> list[float]:
    options = {"--text": folder / "text", "--width": WIDTH, "--steps": steps, "--ops": ops}
    command = [sys.executable, EXAMPLE, *(str(x) for pair in options.items() for x in pair)]
    (record := folder / ops).touch()
    environment = os.environ | {"TORCH_HOPPER_RECORD": str(record)}
    log = subprocess.check_output(command, env=environment, text=True)
    assert all(word in record.read_text() for word in KERNELS[ops]), f"{ops} lacks {KERNELS[ops]}"
    print(ops, "trained for", re.findall(r"'train_runtime': '?([^',]+)", log)[0], "s", flush=True)
    return [float(loss) for loss in re.findall(r"'loss': '?([^',]+)", log)]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="a multiple of 100")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(KERNELS)) as pool:
        Path(name, "text").write_text(text := standard_library(steps * BYTES_PER_STEP), "utf-8")
        runs = list(pool.map(partial(losses_of, Path(name), steps), KERNELS))
    print(f"{steps * BYTES_PER_STEP / len(text):.1f} epochs. Mean losses, and over PyTorch's:")
    print(f"{'up to step':>10} {'PyTorch':>8} {'ours':>17} {'ours, fp8':>17}")
    logs = steps // STEPS_PER_LOG // ROWS
    for end in range(logs, logs * ROWS + 1, logs):
        plain, *ours = (statistics.mean(losses[end - logs : end]) for losses in runs)
        cells = (f"{loss:8.4f} {loss / plain - 1:+8.2%}" for loss in ours)
        print(f"{end * STEPS_PER_LOG:10} {plain:8.4f}", *cells)
    return not all(abs(loss / plain - 1) <= TOLERANCE for loss in ours)


if __name__ == "__main__":
    sys.exit(main())
