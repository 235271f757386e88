"""The command line: `build` and `info`."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import torch
from tqdm import tqdm

from .aot import (
    builder,
    driver_version,
    dsl_runtime,
    kernel_list,
    launcher,
    resources,
    store,
    toolchain,
)
from .aot.loader import compiles_on_demand
from .runtime.hardware import is_hopper
from .specs.sets import SETS, for_all_sizes


def build(arguments: argparse.Namespace) -> None:
    folder, keep_ir = arguments.out or store.cache_folder(), arguments.keep_ir
    specs = for_all_sizes(spec for path in arguments.lists for spec in kernel_list.read(path))
    if arguments.set or not arguments.lists:
        specs += SETS[arguments.set or "core"]()
    specs = list(dict.fromkeys(specs))
    missing = [spec for spec in specs if not store.is_built(spec, folder, keep_ir)]
    with tqdm(total=len(missing), unit="kernel", disable=None) as bar:
        builder.build(missing, folder, jobs=arguments.jobs, keep_ir=keep_ir, advance=bar.update)
    launcher.build(folder)
    if arguments.standalone:
        dsl_runtime.build_standalone(folder)
    for spec in specs if keep_ir else ():
        used = resources.read((folder / store.library_name(spec)).with_suffix(".cubin"))
        print(f"{spec.label}: {used.registers} registers, {used.spilled_bytes} bytes spilled")
    print(f"{folder}: compiled {len(missing)} of {len(specs)} kernels; the rest were there")


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except store.KernelError as error:
        problems.append(str(error))


def info(_: argparse.Namespace) -> None:
    problems = []
    for name in ("torch_hopper", "torch", toolchain.COMPILER, "apache-tvm-ffi"):
        versions = (found.version for found in metadata.distributions(name=name))
        print(f"{name}: {next(versions, 'not installed')}")
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    print(f"GPU: {', '.join(map(torch.cuda.get_device_name, gpus)) or 'none'}")
    if not any(map(is_hopper, gpus)):
        problems.append("there is no Hopper GPU, so the ops run their PyTorch reference")
    cuda = driver_version.installed()
    print(f"driver: {f'for CUDA {cuda[0]}.{cuda[1]}' if cuda else 'none'}")
    with _noting(problems):
        driver_version.require()
    print("folders searched:")
    for folder in store.search_folders():
        libraries = list(folder.glob("*.so"))
        kernels = [
            path for path in libraries if not path.name.startswith(("runtime-", "launcher-"))
        ]
        print(f"  {folder}: {f'{len(kernels)} kernels' if folder.is_dir() else 'absent'}")
        problems += [f"{path} is damaged" for path in libraries if not store.is_whole(path)]
        if any(driver_version.needed_by(path) == driver_version.CUDA_13 for path in kernels):
            with _noting(problems):
                driver_version.require(driver_version.CUDA_13, folder)
    for name, members in SETS.items():
        found = [bool(store.find(store.library_name(spec))) for spec in members()]
        print(f"{name} set: {sum(found)} of {len(found)} kernels found")
        if name == "core" and not all(found):
            problems.append("core kernels are missing: run `python -m torch_hopper build`")
    can_compile = toolchain.has_compiler() and compiles_on_demand()
    print(f"a missing kernel is {'compiled' if can_compile else 'an error'}")
    if not (compiles_on_demand() or store.find(launcher.library_name())):
        problems.append("the launcher is missing: run `python -m torch_hopper build`")
    with _noting(problems):
        print(f"runtime: {dsl_runtime.locate()}")
        dsl_runtime.load()
    for problem in problems:
        print(f"problem: {problem}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_hopper")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="compile the missing kernels; needs no GPU")
    command.set_defaults(run=build)
    command.add_argument("--set", choices=SETS, help="default: core, unless --from is given")
    command.add_argument(
        "--from",
        dest="lists",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a kernel list that TORCH_HOPPER_RECORD wrote",
    )
    command.add_argument("--out", metavar="DIR", type=Path, help="default: the user's cache")
    command.add_argument("--jobs", metavar="N", type=int, help="default: one for each core")
    command.add_argument(
        "--standalone", action="store_true", help="add the runtime, so that DIR needs no DSL"
    )
    command.add_argument(
        "--keep-ir", action="store_true", help="keep PTX and cubin; report registers and spills"
    )
    command = commands.add_parser("info", help="versions, GPUs, kernels found, and what is wrong")
    command.set_defaults(run=info)
    arguments = parser.parse_args()
    if getattr(arguments, "jobs", None) is not None and arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}, but must be at least 1")
    try:
        arguments.run(arguments)
    except (store.KernelError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
