"""All families of kernels: each folder here is one."""

from importlib import import_module
from pathlib import Path

from .family import Family

FAMILIES: dict[str, Family] = {
    path.parent.name: import_module(f".{path.parent.name}.family", __package__).FAMILY
    for path in sorted(Path(__file__).parent.glob("*/family.py"))
}
SPEC_TYPES = {kind: x for family in FAMILIES.values() for kind, x in family.spec_types.items()}
PART_TYPES = {name: family.part_types for name, family in FAMILIES.items()}
