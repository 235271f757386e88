"""Runs a mixer's `forward` with stand-ins, which note their arguments and give new samples."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ....recognition.attributes import Opaque
from ....recognition.operations import BATCH
from ....recognition.trial import Trial
from ....recognition.verdicts import Unsuitable
from ...mlp import is_linear
from . import functions
from .forward import substituted
from .packing import PACKING_NAMES

VECTORS = "A_log", "dt_bias", "D"
FUNCTIONS = "exp", "sigmoid", "softplus"
NORM = "<norm>"


class Samples:
    def __init__(self, trial: Trial) -> None:
        self.trial, children = trial, trial.children()
        layers = {name: child for name, child in children.items() if is_linear(child)}
        self.shapes = {name: (x.in_features, x.out_features) for name, x in layers.items()}
        names = [name for name, child in children.items() if isinstance(child, nn.Conv1d)]
        if len(names) != 1 or len(layers) < 2:
            raise Unsuitable(f"it consists of {', '.join(children)}")
        self.convolution, convolution = names[0], children[names[0]]
        self.channels, _, self.taps = trial.peek(convolution, "weight").shape
        widths = sum(self.shapes.values(), (self.channels,))
        trial.choose_length([self.taps, *widths, *(self.channels - width for width in widths)])
        self.weight, self.bias = (self._parameter(convolution, x) for x in ("weight", "bias"))
        self.vectors = {name: self._parameter(trial.module, name) for name in VECTORS}
        inputs, outputs = zip(*self.shapes.values(), strict=True)
        self.x = trial.rows(Counter(x for x in inputs if x in outputs).most_common(1)[0][0])
        self.maps: dict[str, Callable] = {}
        """What stands in for each child that takes one tensor."""
        self.given: dict[Any, Any] = {}
        """The arguments of those children, of our functions and of `NORM`, in the last run."""
        self.results: dict[Any, Tensor] = {}
        for name, child in children.items():
            trial.replace(child, partial(self._call_child, name))
            # A shortcut that declines is handed these.
            for steps in product([(), ("base_layer",)], [("weight",), ("bias",)]):
                if name != self.convolution:
                    trial.replace_tensor(child, *sum(steps, ()), by=torch.zeros(1))
        named = inspect.signature(trial.forward).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in named.values())
        self._packing = {x: Opaque(x) for x in PACKING_NAMES if takes_any or x in named}
        trial.forward = trial.code.meet(substituted(trial, self._stand_in, trial.code.guard))

    def run(self, mask: Tensor | None) -> None:
        def call(x: Tensor, mask: Tensor | None) -> Any:
            self.given, packing = {}, {} if mask is None else self._packing
            return self.trial.call_forward(x, attention_mask=mask, **packing)

        self.mask, self.out = mask, self.trial.run(call, self.x, mask, functions=FUNCTIONS)

    def norm_width(self) -> int:
        weights = (self.trial.peek(child, "weight") for child in self.trial.children().values())
        (width,) = (len(x) for x in weights if isinstance(x, Tensor) and x.dim() == 1)
        return width

    def output_width(self, name: str) -> int:
        """A child that is no linear layer is taken to give a gate for each channel of the keys."""
        return self.shapes[name][1] if name in self.shapes else self.channels // 3

    def _parameter(self, owner: Any, name: str) -> Any:
        if not isinstance(real := self.trial.peek(owner, name), Tensor):
            return None
        sample = self.trial.sample(self.trial.randn(*real.shape))
        self.trial.replace_tensor(owner, name, by=sample)
        return sample

    def _result(self, key: Any, given: Any, *shape: int) -> Tensor:
        if key in self.given:
            raise Unsuitable("it has more than one convolution, scan or norm")
        self.given[key] = given
        if key not in self.results:
            self.results[key] = self.trial.rows(*shape)
        return self.results[key]

    def _call_child(self, name: str, x: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is not None:
            width = x.numel() // (BATCH * self.trial.length)
            return self._result(NORM, (name, x, gate), width).view(x.shape)
        if name not in self.maps:
            flat = self.maps[name] = self.trial.linear_map(x.shape[-1], self.output_width(name))
            if name not in self.shapes:
                width = self.norm_width()
                self.maps[name] = lambda x: flat(x).unflatten(-1, (-1, width))
        self.given[name] = x
        return self.maps[name](x)

    def _stand_in(self, ours: Callable) -> Callable:
        def call(**given: Any) -> Any:
            if ours is functions.convolve:
                return self._result(ours, given, self.channels).mT
            if ours is functions.delta_rule and not given["output_final_state"]:
                return self._result(ours, given, *given["value"].shape[2:]), None
            if ours is functions.mamba2 and not given["return_final_states"]:
                return self._result(ours, given, *given["hidden_states"].shape[2:])
            raise Unsuitable("it keeps a state without a cache")

        return self.trial.stand_in(call)
