"""Recognises the usual wiring of a mixer, for calls without a cache.

A plan holds if its block would have given each stand-in what the module's own `forward` gave it.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....blocks.mixer import (
    DeltaRule,
    Mamba2,
    Operands,
    Source,
    convolution_input,
    masked,
    operands_of,
)
from ....recognition.attributes import Opaque
from ....recognition.guards import Guard
from ....recognition.operations import BATCH
from ....recognition.recognise import recognise
from ....recognition.trial import Trial
from ....recognition.verdicts import Unsuitable
from ....specs.mixers.convolution import MAX_TAPS
from ....specs.mixers.delta_rule import MAX_HEAD_DIM
from ....specs.mixers.mamba2 import MAX_WIDTH
from .functions import ACTIVATIONS, convolve, delta_rule, mamba2, step_of
from .packing import CACHE_NAMES, PACKING_NAMES
from .samples import FUNCTIONS, NORM, VECTORS, Samples
from .sources import candidates, with_layers

_ARGUMENTS = "attention_mask", *PACKING_NAMES, *CACHE_NAMES


class Plan(NamedTuple):
    """It has the names of children and parameters where a `Mixer` has those."""

    sources: tuple[Source, ...]
    convolution: str
    activation: str
    masks_convolution: bool
    scan: DeltaRule | Mamba2 | None
    vectors: tuple[str, ...]
    norm: str | None
    output: str
    untried: tuple[str, ...] = ()
    """Keywords that the module's own forward might act on."""


def plan_of(module: nn.Module, guard: Guard) -> Plan:
    return recognise(module, _recognise, guard, layer_idx=Opaque("the layer's index"))


def _recognise(trial: Trial) -> Plan:
    if "attention_mask" not in trial.check_arguments(_ARGUMENTS):
        raise Unsuitable("it takes no attention_mask")
    samples = Samples(trial)
    samples.run(trial.randn(BATCH, trial.length))
    plan = next((plan for plan in _plans(samples) if _holds(plan, samples)), None)
    if plan is None:
        raise Unsuitable("it does more than the usual between its projections")
    samples.run(None)
    if not _holds(plan, samples):
        raise Unsuitable("it computes something else without a mask")
    keywords = set(filter(str.isidentifier, trial.code.keywords)) - {*_ARGUMENTS}
    return plan._replace(untried=tuple(sorted(keywords)))


def _scans(samples: Samples) -> tuple[list[Any], dict[str, int]]:
    """What the scan may be, and the widths of the operands other than "mixed"."""
    if given := samples.given.get(delta_rule):
        (heads, value_dim), key_dim = given["value"].shape[2:], given["key"].shape[3]
        key_heads = (samples.channels - heads * value_dim) // (2 * key_dim)
        settings = key_heads, heads, key_dim, value_dim, given["use_qk_l2norm_in_kernel"]
        fits = max(key_dim, value_dim) <= MAX_HEAD_DIM and key_heads > 0
        scans = [DeltaRule(*settings, x) for x in (1.0, *samples.trial.numbers("mul")) if fits]
        return scans, {"gate": heads * value_dim, "beta": heads, "decay": given["g"][0, 0].numel()}
    if given := samples.given.get(mamba2):
        (heads, head_dim), (groups, width) = (given[x].shape[2:] for x in ("hidden_states", "B"))
        scan = Mamba2(heads, head_dim, groups, width, tuple(given["dt_limit"]))
        fits = max(head_dim, width) <= MAX_WIDTH
        return [scan] * fits, {"gate": heads * head_dim, "step": heads}
    return [None], {"before": samples.channels, "gate": samples.channels}


def _plans(samples: Samples) -> Iterator[Plan]:
    if convolve not in samples.given or samples.taps > MAX_TAPS:
        return
    activation = ACTIVATIONS.get(samples.given[convolve]["activation"])
    norm, (output,) = samples.given.get(NORM, [None])[0], samples.trial.calls[-1]
    (scans, widths), calls_gate = _scans(samples), bool(samples.maps.keys() - samples.shapes.keys())
    if activation is None or output not in samples.shapes:
        return
    for scan in scans:
        vectors = () if scan is None or calls_gate else VECTORS[: 2 + isinstance(scan, Mamba2)]
        layouts = candidates(samples, scan, {"mixed": samples.channels, **widths})
        for sources, masks in product(layouts, (False, True)):
            yield Plan(sources, samples.convolution, activation, masks, scan, vectors, norm, output)


def _holds(plan: Plan, samples: Samples) -> bool:
    """In the last run."""
    maps, results = samples.maps, samples.results
    sources = tuple(with_layers(source, maps.__getitem__) for source in plan.sources)
    operands = operands_of(sources, masked(samples.x, samples.mask))
    is_usual = plan.scan in _scans(samples)[0] and _has_usual_functions(plan, samples.trial)
    if not (is_usual and _convolves(plan, samples, convolution_input(operands))):
        return False
    mixed = masked(results[convolve], samples.mask if plan.masks_convolution else None)
    if plan.scan is not None and not _scans_alike(plan, samples, mixed, operands):
        return False
    last = operands["gate"] * mixed if plan.scan is None else results[NORM]
    return samples.trial.agree(samples.out, maps[plan.output](last))


def _has_usual_functions(plan: Plan, trial: Trial) -> bool:
    """Each once and with its defaults, but that Mamba-2's mixers may compute their rates twice."""
    found = sorted(operation.name for operation in trial.functions())
    if any(operation.numbers for operation in trial.functions()):
        return False
    if isinstance(plan.scan, DeltaRule):
        return found == (list(FUNCTIONS) if plan.vectors else ["sigmoid"])
    return found in (["exp"], ["exp", "exp"]) if plan.scan else not (found or plan.norm)


def _convolves(plan: Plan, samples: Samples, x: Tensor) -> bool:
    given, bias, agree = samples.given[convolve], samples.bias, samples.trial.agree
    return (
        (ACTIVATIONS.get(given["activation"]), given.get("dilation", 1)) == (plan.activation, 1)
        and agree(given["hidden_states"].mT, x)
        and agree(given["weight"], samples.weight.squeeze(1))
        and (given["bias"] is None if bias is None else agree(given["bias"], bias))
    )


def _scans_alike(plan: Plan, samples: Samples, mixed: Tensor, operands: Operands) -> bool:
    """The scan, and the norm after it."""
    scan: Any = plan.scan
    function = delta_rule if isinstance(scan, DeltaRule) else mamba2
    given, vectors = samples.given[function], tuple(samples.vectors[x] for x in plan.vectors)
    if NORM not in samples.given or any(vector is None for vector in vectors):
        return False
    expected = list(scan.arguments(mixed.split(scan.widths(), -1), operands, vectors))
    if function is delta_rule:
        actual = [given[name] for name in ("query", "key", "value", "g", "beta")]
        copies = actual[0].shape[2] // scan.key_heads  # some mixers repeat the shared heads
        expected[:2] = (x.repeat_interleave(copies, 2) for x in expected[:2])
    else:
        step = step_of(*(given[name] for name in ("dt", "dt_bias", "dt_softplus", "dt_limit")))
        actual = [given["hidden_states"], step, *(given[name] for name in "ABCD")]
    _, x, gate = samples.given[NORM]
    actual += [tensor.reshape(BATCH, samples.trial.length, -1) for tensor in (x, gate)]
    expected += [samples.results[function].flatten(2), operands["gate"]]
    is_usual = all(given.get(name) is None for name in ("initial_state", "initial_states", "z"))
    is_usual = is_usual and x.shape == gate.shape and x.shape[-1] == samples.norm_width()
    return is_usual and all(map(samples.trial.agree, actual, expected))
