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

from ..specs.base import Part, Spec
from ..specs.sets import PART_TYPES, SPEC_TYPES
from ..specs.variants import from_version_1
from .store import KernelError

VERSION = 2
_BETWEEN_ENTRIES = re.compile(r"(?<=})\s*(?={)")
"""Within a line, where a list without a final newline was followed by another."""


def encode(spec: Spec) -> dict[str, Any]:
    return {"version": VERSION, "kind": spec.kind, **_fields_of(spec)}


def _fields_of(part: Part) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Part):
            return {"part": type(value).__name__, **_fields_of(value)}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return {field.name: plain(getattr(part, field.name)) for field in part.static_fields()}


def _part_of(kind: Any, fields: dict[str, Any], family: str) -> Any:
    def built(value: Any) -> Any:
        if isinstance(value, dict):
            own = dict(value)
            name = own.pop("part", None)
            if name not in (known := PART_TYPES.get(family, {})):
                raise ValueError(f"part is {name!r}, but must be one of {', '.join(known)}")
            return _part_of(known[name], own, family)
        return tuple(map(built, value)) if isinstance(value, list) else value

    return kind(**{name: built(value) for name, value in fields.items()})


def without_arguments(spec: Spec) -> Spec:
    return _part_of(type(spec), _fields_of(spec), spec.family)


def decode(entry: Any) -> list[Spec]:
    """An entry of an earlier version may have become several."""
    if not isinstance(entry, dict):
        raise ValueError("an entry must be a JSON object")
    fields = dict(entry)
    version, kind = fields.pop("version", None), fields.pop("kind", None)
    if version not in (1, VERSION):
        raise ValueError(f"version is {version!r}, but this torch_hopper reads 1 and {VERSION}")
    if kind not in SPEC_TYPES:
        raise ValueError(f"kind is {kind!r}, but must be one of {', '.join(SPEC_TYPES)}")
    spec_type = SPEC_TYPES[kind]
    specs = (
        from_version_1(spec_type, fields)
        if version == 1
        else [_part_of(spec_type, fields, spec_type.family)]
    )
    for spec in specs:
        spec.validate()
    return specs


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
            specs += [spec for entry in entries for spec in decode(json.loads(entry))]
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
