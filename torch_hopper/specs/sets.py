"""Which kernels are compiled before a call needs them, as the families state it."""

from collections.abc import Iterable

from .base import Spec
from .families import FAMILIES


def with_variants(specs: Iterable[Spec]) -> list[Spec]:
    """What their calls may choose at any size. A variant has variants of its own."""
    found = dict.fromkeys(specs)
    newest = list(found)
    while newest:
        reached = dict.fromkeys(other for spec in newest for other in spec.variants())
        newest = [spec for spec in reached if spec not in found]
        found |= reached
    return list(found)


def core() -> list[Spec]:
    """What common models train and generate with."""
    return with_variants(spec for family in FAMILIES.values() for spec in family.core())


def everything() -> list[Spec]:
    """Adds every option, layout and dtype, but not every combination of options."""
    rest = (spec for family in FAMILIES.values() for spec in family.rest())
    return with_variants([*core(), *rest])


SETS = {"core": core, "all": everything}


def for_all_sizes(recorded: Iterable[Spec]) -> list[Spec]:
    """What a recorded run may need at any size."""
    specs = list(recorded)
    others = (spec for family in FAMILIES.values() for spec in family.at_other_sizes(specs))
    return with_variants([*specs, *others])


def likely_after(spec: Spec) -> list[Spec]:
    """Its variants and the kernels of its gradients. A wrong guess costs only idle cores."""
    guesses = (guess for family in FAMILIES.values() for guess in family.forecast(spec))
    return [other for other in with_variants([spec, *guesses]) if other != spec]
