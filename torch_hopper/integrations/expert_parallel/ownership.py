"""Which parameters differ from rank to rank, and the errors that keep DDP and FSDP2 off them.

They are plain tensors, so that optimizers can step them together with a model's other parameters.
PyTorch takes plain tensors for replicas: DDP and FSDP2 would mix up the experts of different ranks.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel

from ..._torch_internals import ignore_in_ddp

Group = dist.ProcessGroup | None


class _Share(NamedTuple):
    group: Group
    fsdp_shards: dict[str, Tensor]
    """The optimizer holds these, also while FSDP2 has gathered ones in their place."""


_SHARES: WeakKeyDictionary[Module, _Share] = WeakKeyDictionary()


def register(local: Module, group: Group) -> None:
    """`local` has this rank's share of the group's experts."""
    if local not in _SHARES or _SHARES[local].group is not group:
        _SHARES[local] = _Share(group, {})
        for name, parameter in local.named_parameters():
            _check_fsdp(local, name, parameter)


def groups_by_parameter() -> dict[Tensor, Group]:
    return {
        parameter: share.group
        for local, share in _SHARES.items()
        for parameter in (*local.parameters(), *share.fsdp_shards.values())
    }


def exclude_from_ddp(model: Module) -> None:
    """Makes `DistributedDataParallel(model)` leave the experts of every `ParallelExperts` alone.

    Their gradients then sum over the group's tokens, while DDP averages the others.

    Example:
        >>> exclude_from_ddp(model)  # doctest: +SKIP
        >>> model = DistributedDataParallel(model)  # doctest: +SKIP
    """
    groups, parameters = groups_by_parameter(), model.named_parameters(remove_duplicate=False)
    ignore_in_ddp(model, [name for name, parameter in parameters if parameter in groups])


def ranks_of(group: Group) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD)  # type: ignore[arg-type]


def _check_replicas(ranks: list[int], group: Group, wrapper: str, name: str, remedy: str) -> None:
    if len(shared := sorted({*ranks} & {*ranks_of(group)})) > 1:
        raise ValueError(
            f"torch_hopper: {wrapper} takes {name} for the same on ranks {shared}, but"
            f" ParallelExperts has other experts on each. {remedy}"
        )


def _check_fsdp(module: Module, name: str, parameter: Any) -> None:
    if isinstance(parameter, DTensor) and (share := _SHARES.get(module)):
        if share.fsdp_shards.get(name) is not parameter:
            remedy = "Pass their parameters as ignored_params, or shard them over other ranks."
            ranks = parameter.device_mesh.mesh.flatten().tolist()
            _check_replicas(ranks, share.group, "fully_shard", name, remedy)
        share.fsdp_shards[name] = parameter


def _check_ddp(parent: Module, _: str, model: Module | None) -> None:
    """DDP's constructor adopts the model before it broadcasts the parameters."""
    if isinstance(parent, DistributedDataParallel) and model is not None:
        groups, ranks = groups_by_parameter(), ranks_of(parent.process_group)
        remedy = "Call torch_hopper.integrations.expert_parallel.exclude_from_ddp(model) first."
        for name, parameter in model.named_parameters():
            if parameter in groups and name not in parent.parameters_to_ignore:
                _check_replicas(ranks, groups[parameter], "DistributedDataParallel", name, remedy)


register_module_module_registration_hook(_check_ddp)
register_module_parameter_registration_hook(_check_fsdp)
