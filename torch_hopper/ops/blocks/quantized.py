"""The blocks' ops on quantised weights. Each weight's argument is its data."""

from typing import Any

from ..._torch_internals import schema_of
from ..quantized.weights import SCALE_FIELDS, Quantized
from .blocks import GatedMlp, GatedMlpBackward, Project, ProjectBackward
from .projections import DROPOUT, FIELDS, SLOTS

_SCALES = ", ".join(f"Tensor? weight{i}_{name}" for i in range(SLOTS) for name in SCALE_FIELDS)


def _schema(plain: Any) -> str:
    """That of the plain op, with the scales after its seed, and the format of all weights."""
    ending = f"Tensor? dropout_seed, {_SCALES}, *, str format, float dropout_p=0.0"
    text = str(schema_of(plain.op)).replace("hopper::", "_quantized")
    return text.replace(DROPOUT.removesuffix("0"), ending)


class _WithScales:
    """Hands the plain op a `Quantized` in the place of each weight."""

    def __init__(self, *args: Any, format: str, **options: Any) -> None:
        count = len(SCALE_FIELDS)
        plain, scales = list(args[: -SLOTS * count]), args[-SLOTS * count :]
        for slot in range(SLOTS):
            place = (slot - SLOTS) * FIELDS - 1
            if plain[place] is not None:
                plain[place] = Quantized(format, plain[place], *scales[slot * count :][:count])
                plain[place].check(args[0].device, 2)
        super().__init__(*plain, **options)


class QuantizedProject(_WithScales, Project, schema=_schema(Project)):
    pass


class QuantizedProjectBackward(_WithScales, ProjectBackward, schema=_schema(ProjectBackward)):
    pass


class QuantizedGatedMlp(_WithScales, GatedMlp, schema=_schema(GatedMlp)):
    pass


class QuantizedGatedMlpBackward(_WithScales, GatedMlpBackward, schema=_schema(GatedMlpBackward)):
    pass
