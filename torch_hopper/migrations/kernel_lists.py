"""Reads the entries of kernel lists that earlier releases wrote."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..specs.attention import kernels as attention
from ..specs.attention import parts as attention_parts
from ..specs.base import FLOAT8, Spec, from_fields, require_one_of
from ..specs.gemm import parts
from ..specs.gemm.kernels import Gemm
from ..specs.gemm.tilings import TILINGS

RENAMED_PARTS: dict[tuple[str, str], str] = {}
"""From a family and a part's old name to its new one."""
RENAMED_FIELDS = {("quantize", "has_peaks"): "has_amax"}
"""From a kind or a part's new name, and a field's old name, to its new one."""
_RETIRED_TILES = "128x64", "128x96"
"""Those that the usual main loop had for 16-bit operands."""

_SCHEDULERS = {
    "none": parts.Batched(),
    "rows": parts.GroupedM(),
    "depth": parts.GroupedK(),
    "list": parts.Listed(),
}
_MAIN_LOOPS = {
    "none": parts.MainLoop(),
    "fast": parts.MainLoop(),
    "promoted": parts.PromotingLoop(),
    "blocks": parts.BlockScaledLoop(),
    "columns": parts.BlockScaledLoop(per_column=True),
}


def renamed(value: Any, family: str) -> Any:
    """An entry, or any value in one, with today's names."""
    if isinstance(value, list):
        return [renamed(member, family) for member in value]
    if not isinstance(value, dict):
        return value
    if part := RENAMED_PARTS.get((family, str(value.get("part")))):
        value = value | {"part": part}
    owner = str(value.get("part", value.get("kind")))
    return {RENAMED_FIELDS.get((owner, k), k): renamed(v, family) for k, v in value.items()}


def with_todays_tile(spec: Spec) -> Spec:
    """Any tile stands for all, as a list is built with its variants."""
    if isinstance(spec, Gemm) and spec.tile in _RETIRED_TILES and spec.tile not in spec.tiles:
        return replace(spec, tile=spec.tiles[0])
    return spec


def from_version_1(spec_type: type[Spec], fields: dict[str, Any]) -> list[Spec]:
    """All that the calls which recorded this entry now need. It has flags in place of parts."""
    if spec_type is Gemm:
        # The release that wrote version 1 took fast sums in `fp8_linear`, which now promotes.
        is_fp8_forward = fields.get("scaling") == "fast" and fields.get("b_dtype") == FLOAT8[0]
        forms = [fields, fields | {"scaling": "promoted"}][: 1 + is_fp8_forward]
        return [from_fields(_gemm, form) for form in forms]
    if spec_type is attention.AttentionDelta:
        fields = {"value_dim": fields.get("head_dim"), **fields}
    elif issubclass(spec_type, attention.Attention):
        forms = [fields]
        if fields.get("head_dim") == 256 and spec_type is not attention.ScaledAttentionForward:
            # That kernel also served heads of up to 160, which now have their own.
            forms.append(fields | {"head_dim": 160, "value_dim": 160})
            forms[1] |= {"gradients": "q"} if spec_type is attention.AttentionBackward else {}
        return [from_fields(spec_type, _with_attention_parts(**form)) for form in forms]
    return [from_fields(spec_type, fields)]


def _gemm(
    a_dtype: str,
    b_dtype: str,
    out_dtype: str,
    a_transposed: bool = False,
    b_transposed: bool = False,
    grouping: str = "none",
    activation: str = "none",
    scaling: str = "none",
    gradient_of: str = "none",
    tile: str = "128x128",
) -> Gemm:
    def epilogue() -> Iterator[parts.Step]:
        if gradient_of != "none":
            yield parts.ActivationBackward(out_dtype, gradient_of)
            return
        if scaling in ("fast", "promoted"):
            yield parts.Dequantize()
        if out_dtype != "int32" and grouping == scaling == activation == "none":
            yield from (parts.Scale(), parts.Addend())
        if out_dtype != "int32" and grouping in ("none", "rows"):
            yield parts.Bias()
        if grouping == "rows" and scaling != "none":
            yield parts.ZeroRest()
        if activation != "none":
            yield from [parts.SavePreact()] * (scaling == "none")
            yield parts.Activation(activation)
        yield parts.Store(out_dtype)

    require_one_of("grouping", grouping, _SCHEDULERS)
    require_one_of("scaling", scaling, _MAIN_LOOPS)
    require_one_of("tile", tile, TILINGS)
    b_loader = parts.GatedLoader if activation in list(parts.GATED) else parts.TmaLoader
    loaders = parts.TmaLoader(a_dtype, a_transposed), b_loader(b_dtype, b_transposed)
    spec = Gemm(*loaders, tuple(epilogue()), _SCHEDULERS[grouping], _MAIN_LOOPS[scaling])
    # A list may name a tile that the rules no longer choose.
    return replace(spec, tile=tile if tile in spec.tiles else spec.tiles[0])


def _with_attention_parts(
    softcap: bool = False,
    alibi: bool = False,
    dropout: bool = False,
    bias: str = "none",
    bias_per_query: bool = False,
    **other_fields: Any,
) -> Mapping[str, Any]:
    flags = {"softcap": softcap, "alibi": alibi, "dropout": dropout}
    for name, flag in flags.items():
        require_one_of(name, flag, (False, True))
    changes = (
        *[attention_parts.Softcap()] * bool(softcap),
        *[attention_parts.Bias(bias, bias_per_query)] * (bias != "none"),
        *[attention_parts.Alibi()] * bool(alibi),
    )
    dropped = attention_parts.Dropout() if dropout else None
    return {"score_changes": changes, "dropout": dropped, **other_fields}
