"""Instructions between the lanes of a warp, and those without an effect in this model."""

import numpy as np

from .assembler import models
from .faults import Fault
from .values import LANES, require_converged, spread

_ELECTED = LANES == 0


@models(r"shfl\.sync\.(idx|up|bfly)\.b32", "u:ui")
def shuffle(warp, mask, mode, value, lane, _bound, _members):
    require_converged(mask)
    if mode == "up":
        lane = np.where(lane <= LANES, LANES - lane, LANES)
    return value[(LANES ^ lane if mode == "bfly" else lane) & 31] if value.ndim else value


@models(r"vote\.sync\.any\.pred", "p:pi")
def vote(warp, mask, condition, _members):
    require_converged(mask)
    return condition.any()


@models(r"vote\.sync\.ballot\.b32", "u:pi")
def ballot(warp, mask, condition, _members):
    require_converged(mask)
    return np.packbits(spread(condition), bitorder="little").view(np.uint32)[0]


@models(r"match\.any\.sync\.b32", "u:ui")
def match(warp, mask, value, _members):
    require_converged(mask)
    equal = spread(value)[:, None] == spread(value)
    return np.packbits(equal, 1, bitorder="little").view(np.uint32)[:, 0]


@models(r"elect\.sync", "p:i")
def elect(warp, mask, _members):
    require_converged(mask)
    return _ELECTED


@models(r"bar\.warp\.sync", ":i")
def synchronise(warp, mask, _members):
    require_converged(mask)


@models(r"mov\.u32", "i:*")
def special_register(warp, mask, name):
    cta = warp.cta
    index, count = (x[0] // len(cta.cluster) for x in (cta.index, cta.grid))
    return np.int32(
        {"%cluster_ctarank": cta.rank, "%clusterid.x": index, "%nclusterid.x": count}[name]
    )


@models(r"trap", ":")
def trap(warp, mask):
    raise Fault("the kernel traps")


@models(
    r"(?:prefetch|cp\.async\.bulk\.prefetch|fence\.mbarrier_init|fence\.proxy\.tensormap).*", ":*"
)
@models(r"wgmma\.fence\.sync\.aligned", ":")
def ignore(warp, mask, *operands):
    pass
