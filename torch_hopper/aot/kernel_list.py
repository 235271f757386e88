"""Lists of specs: `TORCH_HOPPER_RECORD` writes one, and `build --from` reads it.

Each line is a JSON object with `version`, `kind` and the spec's fields. So ranks can append to
one file, and files can be concatenated.
"""

import codecs
import json
import os
import re
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from ..specs.base import Spec
from ..specs.sets import SPEC_TYPES
from .store import KernelError

VERSION = 1
_BETWEEN_ENTRIES = re.compile(r"(?<=})\s*(?={)")
"""Within a line, where a list without a final newline was followed by another."""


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


def _text_and_encoding(path: Path) -> tuple[str, str]:
    data = path.read_bytes()
    # Plain "utf-16" would append in this machine's byte order.
    encoding = "utf-16-be" if data.startswith(codecs.BOM_UTF16_BE) else json.detect_encoding(data)
    return data.decode(encoding, errors="replace").replace("\ufeff", ""), encoding


def read(path: Path) -> list[Spec]:
    specs = []
    for number, line in enumerate(_text_and_encoding(path)[0].splitlines(), 1):
        try:
            entries = filter(None, _BETWEEN_ENTRIES.split(line.strip()))
            specs += [decode(json.loads(entry)) for entry in entries]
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
    text, encoding = _text_and_encoding(path) if path.is_file() else ("", "utf-8")
    start = "\n" if text and not text.endswith("\n") else ""
    with path.open("a", encoding=encoding) as file:
        file.write(f"{start}{json.dumps(encode(spec))}\n")
