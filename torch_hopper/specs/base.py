"""What every spec, and every part of one, has in common."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from functools import cache
from inspect import Parameter, signature
from itertools import groupby
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin

SHARED_BYTES = 227 * 1024
"""The most shared memory that a CTA may use on Hopper."""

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
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "e4m3fn": "e4m3"}

Long = Annotated[int, "64 bits"]
Address = Annotated[int, "address"]
"""Of global memory. 0 stands for an absent tensor."""
_T = TypeVar("_T")


def runtime(default: _T) -> _T:
    """Declares a field as a kernel's run-time argument, which is no part of its identity.

    Its type is `int`, `Long`, `Address`, `float`, a NamedTuple of those, or a tuple of `Long`.
    """
    return field(default=default, compare=False, repr=False, kw_only=True)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def require_one_of(name: str, value: object, choices: Collection) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} is {value!r}, but must be one of {list(choices)}")


def from_fields(make: Callable[..., _T], values: Mapping[str, Any]) -> _T:
    """`make(**values)`, with a `ValueError` that names a missing or an unknown field."""
    name, defaults = make.__name__.strip("_"), _defaults(make)
    for given in values:
        require_one_of(f"a field of {name}", given, defaults)
    if missing := [x for x in defaults if x not in values and defaults[x] is Parameter.empty]:
        raise ValueError(f"{name} needs the field {missing[0]!r}")
    return make(**values)


@cache
def _defaults(make: Callable) -> dict[str, Any]:
    arguments = [x.name for x in fields(make) if not x.compare] if is_dataclass(make) else []
    parameters = signature(make).parameters.values()
    return {x.name: x.default for x in parameters if x.name not in arguments}


@dataclass(frozen=True)
class Part:
    """A piece of a kernel. The class of the same name under `kernels` implements it.

    Its plain fields shape the code, and users store them in kernel lists. So they say what is
    computed, and one that is added later needs a default. Its `runtime` fields are arguments.
    """

    choices: ClassVar[Mapping[str, Collection]] = {}
    """The values that a field may take."""
    is_abstract: ClassVar[bool] = True
    """Set by a class that only names a kind of part. It is not inherited."""

    @classmethod
    def static_fields(cls) -> list[Field]:
        return [declared for declared in fields(cls) if declared.compare]

    def parts(self) -> Iterator["Part"]:
        """The parts that it is made of."""
        for declared in self.static_fields():
            value = getattr(self, declared.name)
            members = value if isinstance(value, tuple) else (value,)
            yield from (member for member in members if isinstance(member, Part))

    @property
    def label(self) -> str:
        """A readable name, which leaves out the fields that have their default."""
        return "_".join([snake_case(type(self).__name__), *self._words()])

    def _words(self) -> Iterator[str]:
        for declared in self.static_fields():
            value = getattr(self, declared.name)
            if value == declared.default:
                continue
            if isinstance(value, Part | tuple):
                yield from (part.label for part in ([value] if isinstance(value, Part) else value))
            elif value is True:
                yield declared.name
            else:
                yield str(value) if declared.default is MISSING else f"{declared.name}_{value}"

    def validate(self) -> None:
        """Raises `ValueError` for values, or a combination of parts, that no kernel supports."""
        self.require(not vars(type(self)).get("is_abstract"), "that only names a kind of part")
        for declared in self.static_fields():
            name, value = declared.name, getattr(self, declared.name)
            if not _is_a(value, declared.type):
                wanted = re.sub(r"<class '|'>|\w+\.", "", str(declared.type))
                raise ValueError(f"{name} is {value!r}, but must be of type {wanted}")
            require_one_of(name, value, self.choices.get(name, [value]))
        for part in self.parts():
            part.validate()

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise ValueError(f"no kernel is {self.label}: {rule}")


def _is_a(value: object, hint: Any) -> bool:
    if get_origin(hint) is tuple:
        return isinstance(value, tuple) and all(_is_a(item, get_args(hint)[0]) for item in value)
    return isinstance(value, hint) and isinstance(value, bool) == (hint is bool)


@dataclass(frozen=True)
class Spec(Part):
    """A whole kernel: its only constructor argument, and its cache key."""

    kind: ClassVar[str]
    """The name in kernel lists, file names and profiles."""
    family: ClassVar[str]
    """The folders under `specs` and `kernels` that define it."""
    kernel: ClassVar[str]
    """The class that implements it, as "module:Class" within the family."""

    @property
    def label(self) -> str:
        return "-".join([self.kind, *self._words()])

    @property
    def profiler_name(self) -> str:
        """Its symbol, such as `hopper_gemm_bf16_128x256_swiglu`. Similar kernels may share one."""
        words = "_".join(["hopper", self.kind, *self._telling_words()]).replace("float8_", "")
        return "_".join(_SHORT_DTYPES.get(word, word) for word, _ in groupby(words.split("_")))

    def _telling_words(self) -> Iterator[str]:
        return self._words()

    def variants(self) -> Sequence["Spec"]:
        """What the same call may launch at any size."""
        return [self]
