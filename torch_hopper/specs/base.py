"""What every spec has in common."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Annotated, ClassVar

SHARED_BYTES = 227 * 1024
"""The most shared memory that a block may use on Hopper."""

HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
INT8 = ("int8", "uint8")
ITEM_BYTES = {
    "float32": 4,
    "int32": 4,
    **dict.fromkeys(HALVES, 2),
    **dict.fromkeys(FLOAT8 + INT8, 1),
}

Long = Annotated[int, 64]
"""A run-time argument that takes 64 bits, such as an address or a stride."""


@dataclass(frozen=True)
class Spec:
    """A kernel's only constructor argument, and its whole cache key.

    Users store specs in kernel lists. So fields say what a kernel computes, while tile sizes are
    derived from them, and a field that is added later needs a default.
    """

    kind: ClassVar[str]
    """The name in kernel lists and file names."""
    family: ClassVar[str]
    """The package under `kernels`, and the module under `specs`, that define the kernel."""
    kernel: ClassVar[str]
    """The class that implements it, as "module:Class" within the family."""
    choices: ClassVar[Mapping[str, Collection]] = {}
    """The values that a field may take."""

    @property
    def label(self) -> str:
        """A readable name, which leaves out the fields that have their default."""
        parts = [self.kind]
        for field in fields(self):
            value = getattr(self, field.name)
            if field.default is MISSING and not isinstance(value, bool):
                parts.append(str(value))
            elif value != field.default:
                parts.append(field.name if value is True else f"{field.name}_{value}")
        return "-".join(parts)

    def relatives(self) -> Sequence["Spec"]:
        """What the same call may choose at other sizes, this spec included."""
        return [self]

    def validate(self) -> None:
        """Refuse a spec from a kernel list that names no kernel."""
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type:
                raise ValueError(f"{field.name} is {value!r}, but must be a {field.type}")
            if value not in (choices := self.choices.get(field.name, [value])):
                raise ValueError(f"{field.name} is {value!r}, but must be one of {list(choices)}")
