"""In a state dict, a rank's experts and their optimizer state are its shard of a DTensor.

Of plain tensors under one key, `torch.distributed.checkpoint` would keep only one rank's.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from .ownership import Group, groups_by_parameter, ranks_of

_EXPERTS = "hopper_experts"
"""The name of the mesh dimension. Users' files hold it."""


def _is_split(value: Any, group: Group) -> bool:
    """Scalars, such as a count of steps, are the same on all ranks."""
    has_rows = isinstance(value, Tensor) and value.dim() > 0
    return has_rows and dist.is_initialized() and dist.get_world_size(group) > 1


def _dtensor(local: Tensor, mesh: DeviceMesh, placements: Any, shape: tuple[int, ...]) -> Tensor:
    like = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


def to_stored(value: Any, group: Group) -> Any:
    """A view of it. If FSDP2 has sharded it, the group comes first in its mesh."""
    if not _is_split(value, group):
        return value
    groups, ranks = [group or dist.group.WORLD], torch.tensor(ranks_of(group), device="cpu")
    shape, placements = (len(ranks) * len(value), *value.shape[1:]), [Shard(0)]
    if isinstance(value, DTensor):
        inner = value.device_mesh
        groups += inner.get_all_groups()
        ranks = ranks.view(-1, *[1] * inner.ndim) + (inner.mesh - dist.get_rank())
        value, placements = value.to_local(), [*placements, *value.placements]
    names = _EXPERTS, *(f"fsdp_{dim}" for dim in range(1, ranks.dim()))
    mesh = DeviceMesh.from_group(groups, value.device.type, ranks, mesh_dim_names=names)  # type: ignore[arg-type]
    return _dtensor(value, mesh, placements, shape)


def from_stored(value: Any, parameter: Tensor, group: Group) -> Any:
    """This rank's part of a DTensor or of all experts. A part is taken as it is."""
    if _has_experts_dimension(value):
        _check_rank(value.device_mesh, group)
        return _without_experts_dimension(value, parameter)
    if _is_split(value, group) and value.dim() == parameter.dim():
        ranks = dist.get_world_size(group)
        if len(value) == ranks * len(parameter):
            return value.chunk(ranks)[dist.get_rank(group)].clone()
    return value


def _check_rank(mesh: Any, group: Group) -> None:
    """A mesh from a file still has the coordinates of the rank that wrote it."""
    stored, ranks = (mesh.get_coordinate()[0], mesh.size(0)), dist.get_world_size(group)
    if stored != (dist.get_rank(group), ranks):
        raise ValueError(
            f"torch_hopper: this state dict has only the experts of rank {stored[0]} of"
            f" {stored[1]}, but this is rank {dist.get_rank(group)} of {ranks}. Save and load a"
            " file on each rank, or use torch.distributed.checkpoint."
        )


def _without_experts_dimension(value: DTensor, parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return value.to_local()
    shape = len(value) // value.device_mesh.size(0), *value.shape[1:]
    return _dtensor(value.to_local(), parameter.device_mesh, value.placements[1:], shape)


def _has_experts_dimension(value: Any) -> bool:
    return isinstance(value, DTensor) and _EXPERTS in (value.device_mesh.mesh_dim_names or ())


def _saved(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    groups = groups_by_parameter()

    def convert(value: Any, parameter: Tensor) -> Any:
        return to_stored(value, groups[parameter]) if parameter in groups else value

    return _converted(optimizer, state_dict, convert)


def _loaded(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """The experts may get their `ParallelExperts` only later, in the model's forward."""
    groups = groups_by_parameter()

    def convert(value: Any, parameter: Tensor) -> Any:
        if parameter in groups:
            return from_stored(value, parameter, groups[parameter])
        return (
            _without_experts_dimension(value, parameter) if _has_experts_dimension(value) else value
        )

    return _converted(optimizer, state_dict, convert)


def _converted(optimizer: Optimizer, state_dict: Any, convert: Callable[[Any, Tensor], Any]) -> Any:
    """A copy, since a state dict shares each parameter's state with its optimizer."""
    states = dict(state_dict["state"])
    keys = (key for entry in state_dict["param_groups"] for key in entry["params"])
    parameters = (parameter for entry in optimizer.param_groups for parameter in entry["params"])
    for key, parameter in zip(keys, parameters, strict=False):  # PyTorch reports a mismatch
        if isinstance(state := states.get(key), dict):
            changed = {name: convert(value, parameter) for name, value in state.items()}
            if any(changed[name] is not state[name] for name in state):
                states[key] = changed
    return {**state_dict, "state": states}


def _extend_optimizers() -> None:
    """Their hooks are for one optimizer each, and we never see the user's."""
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @wraps(save)
    def state_dict(self: Optimizer) -> Any:
        with self.register_state_dict_post_hook(_saved, prepend=True):
            return save(self)

    @wraps(load)
    def load_state_dict(self: Optimizer, state_dict: Any) -> None:
        with self.register_load_state_dict_pre_hook(_loaded):
            load(self, state_dict)

    Optimizer.state_dict, Optimizer.load_state_dict = state_dict, load_state_dict  # type: ignore[method-assign]


_extend_optimizers()
