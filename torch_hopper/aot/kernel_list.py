"""Lists of specs: `TORCH_HOPPER_RECORD` writes one, and `build --from` reads it.

Each line is a JSON object with `version`, `kind` and the spec's fields, in which a part is an
object with its name under `part`. So ranks can append to one file, and files can be concatenated.
"""

import codecs
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from ..migrations.kernel_lists import from_version_1, renamed, with_todays_tile
from ..specs.base import Part, Spec, from_fields, require_one_of
from ..specs.families import PART_TYPES, SPEC_TYPES
from .store import KernelError

VERSION = 2
_SEAM = re.compile(r"\ufeff|(?<=})\s*(?={)")
"""Between concatenated lists: a byte order mark, or the lack of a final newline."""


def encode(spec: Spec) -> dict[str, Any]:
    return {"version": VERSION, "kind": spec.kind, **_fields_of(spec)}


def _fields_of(part: Part) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Part):
            return {"part": type(value).__name__, **_fields_of(value)}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return {field.name: plain(getattr(part, field.name)) for field in part.static_fields()}


def _part_of(part_type: type[Part], fields: dict[str, Any], family: str) -> Any:
    def built(value: Any) -> Any:
        if isinstance(value, dict):
            inner = dict(value)
            name = inner.pop("part", None)
            require_one_of("part", name, PART_TYPES[family])
            return _part_of(PART_TYPES[family][name], inner, family)
        return tuple(map(built, value)) if isinstance(value, list) else value

    return from_fields(part_type, {name: built(value) for name, value in fields.items()})


def without_arguments(spec: Spec) -> Spec:
    return _part_of(type(spec), _fields_of(spec), spec.family)


def decode(entry: Any) -> list[Spec]:
    """An entry of an earlier version may have become several."""
    if not isinstance(entry, dict):
        raise ValueError(f"an entry must be a JSON object, and not {type(entry).__name__}")
    require_one_of("version", entry.get("version"), (1, VERSION))
    require_one_of("kind", entry.get("kind"), SPEC_TYPES)
    spec_type = SPEC_TYPES[entry["kind"]]
    fields = renamed(entry, spec_type.family)
    del fields["kind"]
    if fields.pop("version") == 1:
        specs = from_version_1(spec_type, fields)
    else:
        specs = [with_todays_tile(_part_of(spec_type, fields, spec_type.family))]
    for spec in specs:
        spec.validate()
    return specs


def read(path: Path) -> list[Spec]:
    data, specs = path.read_bytes(), []
    text = data.decode(json.detect_encoding(data), errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        for entry in filter(str.strip, _SEAM.split(line)):
            try:
                specs += decode(json.loads(entry))
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno} of {entry[:40]!r}"
                raise KernelError(
                    f"{path}, line {number}: a line must be one JSON object. {cause}"
                ) from None
            except ValueError as error:
                raise KernelError(f"{path}, line {number}: {error}") from error
    if not specs:
        raise KernelError(f"{path} lists no kernels. Record a run with TORCH_HOPPER_RECORD={path}")
    return list(dict.fromkeys(specs))


def recording() -> bool:
    return bool(os.environ.get("TORCH_HOPPER_RECORD"))


def record(spec: Spec) -> None:
    if recording():
        _append_once(spec, Path(os.environ["TORCH_HOPPER_RECORD"]).expanduser())


@cache
def _append_once(spec: Spec, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.read_bytes() if path.is_file() else b""
    # Plain "utf-16" would append in this machine's byte order.
    encoding = "utf-16-be" if data.startswith(codecs.BOM_UTF16_BE) else json.detect_encoding(data)
    start = "\n" if data and not data.rstrip(b"\0").endswith(b"\n") else ""
    with path.open("a", encoding=encoding) as file:
        file.write(f"{start}{json.dumps(encode(spec))}\n")
