"""Ways in which a forward can read a number from outside its module, each with a change of that."""

import os
import sys
import types
from collections import deque
from contextvars import ContextVar
from enum import Enum


class Settings:
    factor = 2.0
    __slots__ = "__dict__", "slot"

    @property
    def derived(self):
        return self.factor * FACTOR

    @classmethod
    def shared(cls):
        return cls.factor

    def __getitem__(self, _):
        return 2.0


class Renamed:
    first, second, names = 2.0, 3.0, {"factor": "first"}

    def __getattribute__(self, name):
        name = Renamed.names.get(name, name)
        return super().__getattribute__(name)


class Prefixed:
    _factor = 2.0

    def __getattr__(self, name):
        return getattr(Prefixed, f"_{name}")


class Mode(Enum):
    FAST, EXACT = [2.0], [3.0]


FACTOR, FACTORS, TABLE, SETTINGS = 2.0, [2.0], {"factor": 2.0}, Settings()
SETTINGS.slot = 2.0
VARIABLE, LIBRARY = ContextVar("factor", default=2.0), types.ModuleType("library")
LIBRARY.factor = 2.0
HELD = [SETTINGS, LIBRARY]
NAMESPACE, QUEUE, SPAN = types.SimpleNamespace(factor=2.0), deque(maxlen=2), range(2, 2)


def helper(factor=2.0):
    return factor


def enclosing(factor=2.0):
    return lambda m: factor


def importing(m):
    from tests.support.surroundings import FACTOR

    return FACTOR


enclosed, here = enclosing(), sys.modules[__name__]
READINGS = {
    "global": (lambda m: FACTOR, lambda p: p.setattr(here, "FACTOR", 3.0)),
    "import": (importing, lambda p: p.setattr(here, "FACTOR", 3.0)),
    "list": (lambda m: sum(FACTORS), lambda p: p.setattr(here, "FACTORS", [3.0])),
    "dict": (lambda m: TABLE["factor"], lambda p: p.setitem(TABLE, "factor", 3.0)),
    "new_key": (lambda m: TABLE.get("other", 2.0), lambda p: p.setitem(TABLE, "other", 3.0)),
    "class": (lambda m: SETTINGS.factor, lambda p: p.setattr(Settings, "factor", 3.0)),
    "instance": (lambda m: SETTINGS.factor, lambda p: p.setitem(vars(SETTINGS), "factor", 3.0)),
    "slot": (lambda m: SETTINGS.slot, lambda p: p.setattr(SETTINGS, "slot", 3.0)),
    "property": (lambda m: SETTINGS.derived, lambda p: p.setattr(here, "FACTOR", 3.0)),
    "renamed": (lambda m: Renamed().factor, lambda p: p.setattr(Renamed, "first", 3.0)),
    "library": (lambda m: LIBRARY.factor, lambda p: p.setattr(LIBRARY, "factor", 3.0)),
    "default": (lambda m: helper(), lambda p: p.setattr(helper, "__defaults__", (3.0,))),
    "code": (lambda m: helper(), lambda p: p.setattr(helper, "__code__", (lambda _: 3).__code__)),
    "cell": (enclosed, lambda p: p.setattr(enclosed.__closure__[0], "cell_contents", 3.0)),
    "builtin": (lambda m: abs(2), lambda p: p.setattr(here, "abs", lambda _: 3, raising=False)),
    "enum": (lambda m: Mode.FAST.value[0], lambda p: p.setattr(Mode.FAST, "_value_", [3.0])),
    "name": (lambda m: len(helper.__name__), lambda p: p.setattr(helper, "__name__", "f")),
    "field": (lambda m: QUEUE.maxlen, lambda p: p.setattr(here, "QUEUE", deque(maxlen=3))),
    "equal": (lambda m: SPAN.stop, lambda p: p.setattr(here, "SPAN", range(3, 3))),
    "repr": (lambda m: len(repr(NAMESPACE)), lambda p: p.setattr(NAMESPACE, "factor", 3.25)),
    "new_special_method": (
        lambda m: 2.0 if SETTINGS else 3.0,
        lambda p: p.setattr(Settings, "__len__", lambda _: 0, raising=False),
    ),
    "environment": (lambda m: len(os.environ.get("A_B", "xx")), lambda p: p.setenv("A_B", "xxx")),
    "class_method": (lambda m: Settings.shared(), lambda p: p.setattr(Settings, "factor", 3.0)),
    "subscript": (
        lambda m: SETTINGS[0],
        lambda p: p.setattr(Settings, "__getitem__", lambda *_: 3),
    ),
    "held_class": (lambda m: HELD[0].factor, lambda p: p.setattr(Settings, "factor", 3.0)),
    "held_slot": (lambda m: HELD[0].slot, lambda p: p.setattr(SETTINGS, "slot", 3.0)),
    "held_library": (lambda m: HELD[1].factor, lambda p: p.setattr(LIBRARY, "factor", 3.0)),
    "absent": (
        lambda m: getattr(LIBRARY, "other", 2.0),
        lambda p: p.setattr(LIBRARY, "other", 3.0, raising=False),
    ),
}
