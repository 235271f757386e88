"""All that a training step, or `restore`, may change in a model."""

import random
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .restoration import has_transformers_models

_CONTAINERS = dict, OrderedDict, defaultdict, Counter, list, set


def settings_of(model: nn.Module) -> Iterator[dict[str, Any]]:
    """The attributes of each module and configuration. DDP's belong with its reducer's state."""
    for module in model.modules():
        if not isinstance(module, nn.parallel.DistributedDataParallel):
            yield vars(module)
    if has_transformers_models(model):
        from .transformers.configs import configs_in

        yield from (vars(x) for module in model.modules() for _, x in configs_in(module))


class Snapshot:
    """Values are kept in the host's memory. Containers are refilled, since guards hold them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._reshard()
        self._classes = {module: type(module) for module in model.modules()}
        tables = list({id(table): table for table in settings_of(model)}.values())
        held = [x for table in tables for x in table.values()]
        containers = tables + [x for x in held if type(x) in _CONTAINERS]
        self._containers = [(x, copy(x)) for x in containers]
        tensors = {*model.parameters(), *model.buffers(), *filter(torch.is_tensor, held)}
        # DDP may reduce into the very memory of the gradients that are there now.
        tensors |= {x.grad for x in model.parameters() if x.grad is not None}
        self._values = [(x, x.to("cpu", copy=True)) for x in map(_memory, tensors) if x is not None]
        self._gradients: dict[Tensor, Tensor | None] = {x: x.grad for x in model.parameters()}
        self._generators = [partial(set_state, get()) for get, set_state in _generators(held)]

    def include_leaves(self, loss: Tensor) -> None:
        """A backward also writes the gradients of inputs, and of other models."""
        nodes, seen = [loss.grad_fn], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                if isinstance(leaf := getattr(node, "variable", None), Tensor):
                    self._gradients.setdefault(leaf, leaf.grad)

    def clear_gradients(self) -> None:
        for leaf in self._gradients:
            leaf.grad = None

    def put_back(self) -> None:
        self._reshard()
        for module, kind in self._classes.items():
            module.__class__ = kind
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for memory, values in self._values:
            if not torch.equal(memory.cpu(), values):
                memory.copy_(values)
        for leaf, gradient in self._gradients.items():
            leaf.grad = gradient
        for set_state in self._generators:
            set_state()

    def _reshard(self) -> None:
        """FSDP2 may have left gathered parameters in the modules."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in self._model.modules():
            if fsdp and isinstance(module, fsdp.FSDPModule):
                module.reshard()


def _memory(tensor: Any) -> Tensor | None:
    """A write to it raises no version, so graphs that wait for their backward stay valid."""
    data = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).data
    has_values = type(data) is Tensor and data.layout == torch.strided and not data.is_meta
    return data if has_values else None


def _generators(held: list[Any]) -> Iterator[tuple[Any, Any]]:
    """The functions that get and set each one's state."""
    yield random.getstate, random.setstate
    if numpy := sys.modules.get("numpy"):
        yield numpy.random.get_state, numpy.random.set_state
    for value in (*torch_generators(), *held):
        if isinstance(value, torch.Generator):
            yield value.get_state, value.set_state


def torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]
