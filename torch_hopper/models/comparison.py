"""`compare`: one training step of the user's own, with and without our kernels."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.checks import refuse
from .restoration import has_transformers_models, is_optimized, old_class, undo
from .snapshot import Snapshot, settings_of, torch_generators
from .time_left import TimeLeft, time_left

_TIMED_RUNS, _MODULES_SHOWN = 3, 5
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d


class Run(NamedTuple):
    loss: float
    seconds: float
    """Of the forward and the backward."""
    peak_bytes: int | None
    """All that PyTorch had allocated on the model's GPUs. None on the CPU."""


class GradientError(NamedTuple):
    """Norms of the difference from the plain model's gradient, as fractions of its norm."""

    ours: float
    rounding: float
    """That of the plain model itself, when the outputs of its layers are rounded another way."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. `print(comparison)` shows it again."""

    ours: Run
    plain: Run
    gradients: dict[str, GradientError]
    """By the parameter's name."""
    not_ours: list[TimeLeft]
    """The time outside our kernels, by module, the largest first."""
    had_dropout: bool
    """If so, it was off for the losses and the gradients."""
    draws_differ: bool
    """Whether other random draws differed even so. `rounding` then includes their effect."""

    @property
    def worst_gradient(self) -> str:
        """The one furthest above rounding."""
        usual = statistics.median(error.rounding for error in self.gradients.values())

        def excess(name: str) -> float:
            ours, rounding = self.gradients[name]
            # One that should be zero, as a key's bias has, is all rounding, and says little.
            allowed = 10 * rounding if rounding > 0.3 else max(rounding, usual, 1e-30)
            return math.inf if math.isnan(ours) else ours / allowed

        return max(self.gradients, key=excess)

    def __str__(self) -> str:
        ours, plain, worst = self.ours, self.plain, self.gradients[self.worst_gradient]
        rows: list[tuple[str, ...]] = [("", "plain", "ours", "")]
        rows += [("loss", f"{plain.loss:.6g}", f"{ours.loss:.6g}", "")]
        times = [f"{run.seconds * 1e3:.1f} ms" for run in (plain, ours)]
        rows.append(("time", *times, f"{plain.seconds / ours.seconds:.2f} times the speed"))
        if plain.peak_bytes is None or ours.peak_bytes is None:
            rows.append(("peak memory", "-", "-", "on the CPU, our ops run their references"))
        else:
            peaks = [f"{size / 2**30:.2f} GiB" for size in (plain.peak_bytes, ours.peak_bytes)]
            share = f"{ours.peak_bytes / plain.peak_bytes:.2f} times the memory"
            rows.append(("peak memory", *peaks, share))
        lines = ["{:<12}{:>12}{:>12}   {}".format(*row).rstrip() for row in rows]
        cause = (
            "Rounding and other random draws give" if self.draws_differ else "Rounding alone gives"
        )
        lines.append(f"Worst gradient: {self.worst_gradient}")
        lines.append(f"  It differs by {worst.ours:.1e} of its norm. {cause} {worst.rounding:.1e}.")
        if self.had_dropout:
            lines.append("Dropout was off for the losses and gradients, as our masks differ.")
        lines += ["Most time that is not ours:"] if self.not_ours else []
        for modules, seconds, op in self.not_ours[:_MODULES_SHOWN]:
            lines.append(f"{seconds * 1e3:9.2f} ms  {modules} ({op})")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Comparison(ours={self.ours}, plain={self.plain}, ...)"


def compare(model: nn.Module, step: Callable[[], Tensor]) -> Comparison:
    """Runs a step's forward and backward with and without our kernels, and prints what changed.

    Parameters, gradients, buffers, random generators and the optimised model stay as they were.

    Args:
        model: has been through `optimize` or `convert`.
        step: calls the model, and returns the loss. It is called 13 times, and must take the same
            batch each time.

    Returns:
        The losses, times and peak memories, each gradient's error, and the time that is not ours.

    Example:
        >>> model = torch.nn.Linear(64, 256, dtype=torch.bfloat16, device=device)
        >>> x, _ = torch.randn(8, 64).to(model.weight), torch_hopper.optimize(model)
        >>> found = torch_hopper.compare(model, lambda: model(x).square().sum())
        ... # doctest: +ELLIPSIS +NORMALIZE_WHITESPACE
        plain ours
        loss ...
    """
    if not isinstance(model, nn.Module):
        refuse("model", f"a {type(model).__name__}", "a torch.nn.Module")
    if not is_optimized(model) and all(old_class(x) is type(x) for x in model.modules()):
        refuse("model", "unchanged", "one that optimize or convert has changed")
    if isinstance(step, nn.Module) or not callable(step):
        refuse("step", f"a {type(step).__name__}", "a function that returns a loss")
    runs = _Runs(model, step)
    try:
        with torch.enable_grad():
            comparison = runs.compare()
    finally:
        runs.snapshot.put_back()
    print(comparison)
    return comparison


class _Runs:
    def __init__(self, model: nn.Module, step: Callable[[], Tensor]) -> None:
        self.model, self.step, self.snapshot = model, step, Snapshot(model)
        self.gpus = {x.device for x in model.parameters() if x.is_cuda}

    def compare(self) -> Comparison:
        self._start(is_plain=True)
        had_dropout, plain_loss, plain_draws = self._without_dropout()
        expected = {name: gradient.to("cpu", copy=True) for name, gradient in self._gradients()}
        if not expected:
            refuse("the loss", "independent of the model's parameters", "one that trains them")

        self._start(is_plain=False)
        _, our_loss, our_draws = self._without_dropout()
        errors, draws_differ = self._errors(expected), our_draws != plain_draws

        self._start(is_plain=True)
        for module in self.model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_hook(_round_again)
        for generator in torch_generators() if draws_differ else ():
            generator.manual_seed(generator.initial_seed() ^ 1)
        with torch.compiler.set_stance("force_eager"):  # a graph would not see the hooks
            self._without_dropout()
        rounding = self._errors(expected)
        gradients = {name: GradientError(x, rounding.get(name, 0.0)) for name, x in errors.items()}

        plain, ours = Run(plain_loss, *self._cost(True)), Run(our_loss, *self._cost(False))
        with torch.compiler.set_stance("force_eager"):  # a graph has no modules
            not_ours = time_left(self.model, self._run, bool(self.gpus))
        return Comparison(ours, plain, gradients, not_ours, had_dropout, draws_differ)

    def _start(self, is_plain: bool) -> None:
        self.snapshot.put_back()
        if is_plain:
            undo(self.model)
        if is_plain and has_transformers_models(self.model):
            from .transformers.configs import choose_defaults

            choose_defaults(self.model)

    def _without_dropout(self) -> tuple[bool, float, list]:
        """Whether there was dropout, the loss, and the generators' states after the step."""
        had_dropout = _switch_dropout_off(self.model)
        self.snapshot.clear_gradients()
        loss = self.step()
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            found = f"a {type(loss).__name__}"
            found += f" of shape {list(loss.shape)}" if isinstance(loss, Tensor) else ""
            refuse("the result of step", found, "a loss: one value that requires a gradient")
        self.snapshot.include_leaves(loss)
        self.snapshot.clear_gradients()
        loss.backward()
        return had_dropout, loss.item(), [x.get_state().tolist() for x in torch_generators()]

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.model.named_parameters():
            gradient: Any = parameter.grad
            if gradient is not None:
                is_sharded = hasattr(gradient, "full_tensor")
                yield name, gradient.full_tensor() if is_sharded else gradient.to_dense()

    def _errors(self, expected: dict[str, Tensor]) -> dict[str, float]:
        """An absent gradient counts as zero. Beside a zero, the usual norm is the measure."""
        sizes = {name: _norm(gradient) for name, gradient in expected.items()}
        usual, differences = statistics.median([x for x in sizes.values() if x] or [1.0]), {**sizes}
        for name, actual in self._gradients():
            wanted = expected[name].to(actual.device) if name in expected else 0
            differences[name] = _norm(actual - wanted)
        return {name: x / (sizes.get(name) or usual) for name, x in differences.items()}

    def _run(self) -> float:
        """Its time."""
        self.snapshot.clear_gradients()
        start = self._now()
        self.step().backward()
        return self._now() - start

    def _now(self) -> float:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    def _cost(self, is_plain: bool) -> tuple[float, int | None]:
        self._start(is_plain)
        self._run()
        self.snapshot.clear_gradients()
        for gpu in self.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        seconds = statistics.median(self._run() for _ in range(_TIMED_RUNS))
        return seconds, sum(map(torch.cuda.max_memory_allocated, self.gpus)) if self.gpus else None


def _norm(x: Tensor) -> float:
    return (x if x.itemsize > 2 else x.float()).norm().item()


def _switch_dropout_off(model: nn.Module) -> bool:
    """The mode stays, since training takes other paths. Tells whether any rate was in use."""
    rates = [(vars(module), "p") for module in model.modules() if isinstance(module, _DROPOUTS)]
    rates += [(table, name) for table in settings_of(model) for name in table if "drop" in name]
    rates = [(table, x) for table, x in rates if isinstance(table[x], float) and 0 < table[x] < 1]
    if not (rates and any(module.training for module in model.modules())):
        return False
    for table, name in rates:
        table[name] = 0.0
    return True


def _round_again(module: nn.Module, args: Any, out: Any) -> Any:
    """It moves some values to their neighbours, on average as far as two roundings do."""
    return out * 0.7 / 0.7 if isinstance(out, Tensor) and out.is_floating_point() else out
