"""Lists of specs: `TORCH_HOPPER_RECORD` writes one, and `build --from` reads it.

Each line is a JSON object with `version`, `kind` and the spec's fields. So ranks can append to
one file, and files can be concatenated.
"""

import json
import os
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from ..specs.base import Spec
from ..specs.sets import SPEC_TYPES
from .store import KernelError

VERSION = 1


def encode(spec: Spec) -> dict[str, Any]:
    return {"version": VERSION, "kind": spec.kind, **asdict(spec)}


def decode(entry: Any) -> Spec:
    if not isinstance(entry, dict):
        raise ValueError("an entry must be a JSON object")
    fields = dict(entry)
    version, kind = fields.pop("version", None), fields.pop("kind", None)
    if version != VERSION:
        raise ValueError(f"version is {version!r}, but this torch_hopper reads version {VERSION}")
    if kind not in SPEC_TYPES:
        raise ValueError(f"kind is {kind!r}, but must be one of {', '.join(SPEC_TYPES)}")
    spec = SPEC_TYPES[kind](**fields)
    spec.validate()
    return spec


def read(path: Path) -> list[Spec]:
    specs = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            specs += [decode(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise KernelError(f"{path}, line {number}: {error}") from error
    return list(dict.fromkeys(specs))


def recording() -> bool:
    return bool(os.environ.get("TORCH_HOPPER_RECORD"))


def record(spec: Spec) -> None:
    if recording():
        _append_once(spec, Path(os.environ["TORCH_HOPPER_RECORD"]).expanduser())


@cache
def _append_once(spec: Spec, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(encode(spec)) + "\n")
