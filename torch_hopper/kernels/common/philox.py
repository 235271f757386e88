"""The random numbers of dropout. `reference/dropout.py` computes the same."""

from ...specs.dropout import PHILOX_MULTIPLIER, PHILOX_ROUNDS, PHILOX_WEYL
from .dsl import Int32, Value, instruction


def philox(first: Value, second: Value, key: Value) -> tuple[Value, Value]:
    text = f"{{ .reg .b64 t; mul.wide.u32 t, $2, {PHILOX_MULTIPLIER}; mov.b64 {{$0, $1}}, t; }}"
    for _ in range(PHILOX_ROUNDS):
        low, high = instruction(text, first, outputs=[Int32] * 2, pure=True)
        first, second, key = high ^ key ^ second, low, key + (PHILOX_WEYL - 2**32)
    return first, second
