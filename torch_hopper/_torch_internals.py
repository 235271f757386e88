"""Every private name of PyTorch that the package uses. A new release of it can break only these."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import _C, DispatchKeySet, Tensor
from torch._functorch import config as _functorch_config
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor, is_fake, maybe_get_fake_mode
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "enable_single_level_autograd_function",
    "is_fake",
    "outside_tracing",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

_Function = TypeVar("_Function", bound=Callable)
_PRINTS_INPUTS = torch.__version__ < "2.13"
CLAMP_HAS_GRADIENT_AT_BOUND = torch.__version__ < "2.14"
"""In 16 bits many values fall on a bound exactly, so our clamps follow the release's."""
assert_async = torch._assert_async
excluding: Callable[[DispatchKeySet], AbstractContextManager] = _C._ExcludeDispatchKeyGuard
einsum = _C._VariableFunctions.einsum  # type: ignore[attr-defined]
"""Without the Python wrapper, which takes as long again."""
any_requires_grad = _C._any_requires_grad
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
will_run = _C._will_engine_execute_node  # type: ignore[attr-defined]
"""Whether the running backward needs a node."""
never_compiled = torch._disable_dynamo
"""As `torch.compiler.disable`, but that imports the whole compiler."""
without_torch_function: Callable[[], AbstractContextManager] = _C.DisableTorchFunctionSubclass
without_torch_dispatch: Callable[[], AbstractContextManager] = _C._DisableTorchDispatch
are_transforms_active = _C._are_functorch_transforms_active
is_deterministic = _C._get_deterministic_algorithms
current_gpu: Callable[[], int | None] = getattr(_C, "_cuda_getDevice", type(None))
"""A build without CUDA gives None."""
current_stream_handle: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", bool)
is_capturing: Callable[[], bool] = getattr(_C, "_cuda_isCurrentStreamCapturing", bool)
sm_carveout = _C._get_sm_carveout_experimental
"""How many SMs PyTorch has been asked to leave to other streams, or None."""


def layout_guard(*tensors: Tensor) -> Callable[..., bool]:
    """Tells whether as many others have their classes, layouts, devices and `requires_grad`."""
    options = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return _C._dynamo.guards.TensorGuards(*tensors, **options).check  # type: ignore[arg-type]


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """Takes sizes, strides and a dtype. Inductor's takes a third of the time of `empty`."""
    if device.type == "cuda":
        return _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2], device=device)


def only_accumulates(node: Any) -> bool:
    """Whether the running backward gives a leaf's gradient to its node, and to no Python hook."""
    try:
        if node.variable._backward_hooks or not will_run(node):
            return False
    except RuntimeError:  # `torch.autograd.grad` wants it
        return False
    # A node shows its hooks only to the handle of a further one.
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return len(before.hooks_dict_ref()) == len(after.hooks_dict_ref()) == 1


without_autocast: Callable[[], AbstractContextManager] = _C._DisableAutocast


class LightDispatchMode(TorchDispatchMode):
    """It does not import the compiler, and sets none of the flags that all threads share."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)


def schema_of(op: Any) -> torch.FunctionSchema:
    return op._schema


def positional_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if not argument.kwarg_only]


def base_of(view: Tensor) -> Tensor:
    return view if view._base is None else view._base


is_view: Callable[[Tensor], bool] = Tensor._is_view


def version_of(tensor: Tensor) -> int:
    """Edits in place raise it, but not those through `.data`."""
    return tensor._version


def wrapper_tensor(kind: Any, shape: Any, dtype: torch.dtype, device: Any, **layout: Any) -> Any:
    """An instance without memory. Native code that asks for its address gets an error."""
    wrapper = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device, **layout)
    _C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


no_torch_function: Any = _C._disabled_torch_function_impl
innermost_function_mode = torch.overrides._get_current_function_mode
function_modes = torch.overrides._get_current_function_mode_stack
without_function_modes: Callable[[], AbstractContextManager] = _C.DisableTorchFunction
DISPATCHING_MODULES = {"torch._ops", "_VariableFunctionsClass"}
DISPATCHING_MODULES |= {"torch._C._nn", "torch._C._special", "torch._C._linalg"}
"""The native functions that they hold, or call, ask `__torch_function__` first."""
open_label = torch.ops.profiler._record_function_enter_new
close_label = torch.ops.profiler._record_function_exit._RecordFunction
"""`record_function` without its native calls, which would end a block's deferral."""
LASTING_SWITCHES = (
    "set_eval_frame",
    "_push_saved_tensors_default_hooks",
    "_push_on_torch_dispatch_stack",
    "_increment_nesting",
    "_enter_dual_level",
)
"""The ends of the names that begin compiled code, a checkpoint, a dispatch mode or a transform."""


def is_varlen_attention(function: Any) -> bool:
    """The op behind `varlen_attn`. Importing that would import the whole compiler."""
    return getattr(function, "_qualified_op_name", None) == "torch_attn::_varlen_attn"


def default_device(mode: Any) -> torch.device | None:
    """If the function mode does no more than set one."""
    is_plain = type(mode).__module__ == "torch.utils._device"
    return mode.device if is_plain else None


def become(wrapper: Any, tensor: Tensor) -> bool:
    """Turns the Python object into that tensor, unless native code holds it. Drop `tensor` then."""
    if wrapper._use_count() > 1:
        return False
    _C._swap_tensor_impl(wrapper, tensor)
    wrapper.__class__ = Tensor
    return True


def refuse_reading(wrapper: Tensor, message: str) -> None:
    """For native code that only reads, too. Not under a profiler, which notes inputs' addresses."""
    if not _C._autograd._profiler_enabled():
        storage = _C._storage_address(wrapper)  # type: ignore[attr-defined]
        _C._set_storage_data_ptr_access_error_msg(storage, message)


def is_in_autograd_function() -> bool:
    """Its `forward` switches both modes of autograd off, where `no_grad` leaves one on."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def are_dense(grads: Sequence[Tensor | None]) -> bool:
    """Whether each has its values in memory: it is not batched, sparse, or negated lazily."""
    for grad in grads:
        if grad is not None and (grad.is_neg() or not _C._has_storage(grad)):
            return False
    return True


is_profiled: Callable[[], bool] = _C._autograd._profiler_enabled


def is_watched() -> bool:
    """Whether anything traces, transforms or checks each op."""
    is_traced = _C._len_torch_dispatch_stack() or _C._is_tracing() or torch.is_anomaly_enabled()
    return bool(is_traced or are_transforms_active() or forward_ad._current_level >= 0)


def is_transformed() -> bool:
    """Whether calls are traced by TorchScript, batched, or given tangents."""
    return _C._is_tracing() or are_transforms_active() or forward_ad._current_level >= 0


def is_last_backward(*tensors: Tensor) -> bool:
    """Whether the running backward frees its graph, and nothing traces or batches these."""
    is_plain = all(type(tensor) is Tensor for tensor in tensors) and are_dense(tensors)
    is_kept = torch.is_grad_enabled() or backward_keeps_graph()
    return is_plain and not (is_kept or is_watched())


def packs_saved_tensors() -> bool:
    """Whether `saved_tensors_hooks` are in force, as under a checkpoint."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_be_recomputed() -> bool:
    """Whether this may be one of the two runs of a checkpoint, of either kind."""
    return packs_saved_tensors() or is_in_autograd_function() or _C._current_graph_task_id() != -1


def shares_storage(tensor: Tensor) -> bool:
    """Whether any other tensor has its storage. The storage's Python object counts as one user."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) > 2


def in_dual_level() -> bool:
    """Whether a tensor can have a forward-mode tangent."""
    return forward_ad._current_level >= 0


def redispatch_below_autograd(op: Any, keys: DispatchKeySet, args: tuple, options: dict) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args, **options)


@contextmanager
def outer_transforms_recording() -> Iterator[None]:
    """A node's forward switches both modes of autograd off, also for the levels around its own."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def bare_apply(
    name: str, forward: Callable, backward: Callable, **context_defaults: Any
) -> Callable[..., Any]:
    """The `apply` of a new autograd function, for a kernel at the autograd key.

    The dispatcher has entered one level of `torch.func` by then, which `Function` would do again.
    """
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "_compiled_autograd_key": staticmethod(torch.autograd.Function._compiled_autograd_key),
    }
    function: Any = type(name, (_SingleLevelFunction,), methods)
    for attribute, value in context_defaults.items():
        setattr(function._backward_cls, attribute, value)
    return function.apply


def constant_result(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, but that imports the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def activation_memory_budget() -> float:
    """Below 1, the compiler may recompute anything in the backward, random numbers too."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    of_region = annotations.get("_region_activation_memory_budget")
    return _functorch_config.activation_memory_budget if of_region is None else of_region


def is_plain_fake(tensor: Tensor) -> bool:
    """Whether it stands for a dense tensor of no subclass."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


@contextmanager
def rerunning_on_fakes(fake: Tensor) -> Iterator[None]:
    """As Dynamo runs a node, but without leaving a guard or a pending symbol behind."""
    mode: Any = maybe_get_fake_mode(fake)
    with (
        mode,
        mode.shape_env.suppress_guards(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        _C._EnablePythonDispatcher(),
    ):
        yield


@contextmanager
def on_fakes(fake: Tensor) -> Iterator[None]:
    """New tensors are fakes like this one. A comparison of their sizes becomes a guard."""
    mode: Any = maybe_get_fake_mode(fake)
    with mode, _C._EnablePythonDispatcher():
        yield


def written_by(op: Any, args: tuple, options: dict[str, Any]) -> list[Any]:
    """Also the running statistics of a norm, which its schema does not mark."""
    info, names = _C._SchemaInfo(op._schema), positional_names(op)  # type: ignore[attr-defined]
    given = dict(zip(names, args, strict=False)) | options
    return [value for name, value in given.items() if info.is_mutable(name)]


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The back end that `torch.compile` makes of these."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def shorten_inductor_messages() -> None:
    """Before 2.13, Inductor prints the inputs of each new op, and theirs in turn, for an idle log.

    Behind a dozen layers of opaque ops, such as ours, that does not end.
    """
    if (errors := sys.modules.get("torch._inductor.exc")) and _PRINTS_INPUTS:
        errors.OperatorIssue.operator_str = staticmethod(lambda op, *_: f"  target: {op}")


CHILDREN, PARAMETERS = "_modules", "_parameters"
TENSOR_TABLES = PARAMETERS, "_buffers"
"""The keys in a module's `__dict__` under which its other attributes lie."""
TENSOR_FUNCTION_MODULES = "torch._tensor", "torch.functional", "torch.nn.functional"
"""Their Python functions go straight to `__torch_function__`."""
MODULE_CALL = torch.nn.Module._call_impl.__code__
"""It runs a module's hooks around its `forward`."""
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def hook_tables(module: torch.nn.Module) -> list[tuple[dict, str]]:
    """Each dict of hooks that a call of it would run, as the namespace and the key that hold it."""
    everywhere = [(vars(_modules), f"_global{name}") for name in _HOOKS]
    return [(vars(module), name) for name in _HOOKS] + everywhere


def skipped_by_dynamo(function: _Function) -> _Function:
    """Dynamo makes no frame of it, nor of what it calls. This adds nothing to a call's time."""
    frames = _C._dynamo.eval_frame  # type: ignore[attr-defined]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def while_tracing() -> Callable[[Callable], None]:
    """In traced code, `while_tracing()(f)` has Dynamo call `f(context)` untraced: see `Tracing`."""
    from torch._dynamo.comptime import comptime

    return comptime


class Tracing:
    """The frame that Dynamo is tracing. Its methods take the names of its local variables."""

    def __init__(self, context: Any) -> None:
        self._frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def value_of(self, name: str) -> Any:
        """The real module or function, with no guard on its identity."""
        variable = self._frame.symbolic_locals[name].realize()
        return variable.fn if "fn" in vars(variable) else variable.value

    def is_input(self, name: str) -> bool:
        return self._frame.symbolic_locals[name].source is not None

    def assign(self, name: str, constant: Any) -> None:
        from torch._dynamo.variables.builder import SourcelessBuilder

        self._frame.symbolic_locals[name] = SourcelessBuilder.create(self._frame, constant)

    def graph(self) -> torch.fx.Graph:
        return self._frame.output.graph

    def before_compiling(self, function: Callable[[torch.fx.GraphModule], None]) -> None:
        """It gets the finished graph once, whichever back end follows."""
        if function not in self._frame.output.register_finalizer_fns:
            self._frame.output.add_graph_finalizer(function)

    def pending_writes(self) -> set[tuple[int, str | None]]:
        """The ids of real objects that the graph will change: with an attribute, and with None."""
        effects, writes = self._frame.output.side_effects, set()
        for key, variable in effects.id_to_variable.items():
            if effects.is_modified(variable):
                names = effects.store_attr_mutations.get(variable, ())
                writes |= {(key, name) for name in (None, *names)}
        return writes

    def guard(self, name: str, function: Callable[[Any], str], expected: str) -> None:
        """The graph is used only while `function` gives this for the variable."""
        from torch._dynamo.guards import GuardManagerType, install_guard

        def add(builder: Any, guard: Any) -> None:
            manager = builder.get_guard_manager(guard).lambda_manager(
                function, guard.name, expected, GuardManagerType.GUARD_MANAGER
            )
            reason = f"torch_hopper: {guard.name} computes what it did when it was compiled"
            manager.add_equals_match_guard(expected, [reason], guard.user_stack)

        install_guard(self._frame.symbolic_locals[name].source.make_guard(add))


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """By name, in a tenth of the time that an attribute takes."""
    return module._modules


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it runs more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def remove_forward_hooks(module: torch.nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """Their handles do not survive a copy of the module."""
    hooks = {**module._forward_pre_hooks, **module._forward_hooks}
    tables = [value for name, value in vars(module).items() if re.match("_forward_.*hooks", name)]
    for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
        for table in tables:
            table.pop(key, None)


def wrap_calls(module: torch.nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """As `Module.compile` does. Unlike a hook, it costs no block its fusion."""
    module._compiled_call_impl = wrap(module._call_impl)


def ignore_in_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Besides the parameters that it already ignores."""
    names = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, names)


def remove_library(library: torch.library.Library) -> None:
    library._destroy()


def dtensor() -> SimpleNamespace:
    """What a sharding strategy is made of. Importing it takes a while."""
    from torch.distributed.tensor import DTensor, _dtensor_spec, _op_schema
    from torch.distributed.tensor._ops.utils import generate_redistribute_costs

    return SimpleNamespace(
        DTensorSpec=_dtensor_spec.DTensorSpec,
        OpSpec=_op_schema.OpSpec,
        OpStrategy=_op_schema.OpStrategy,
        RuntimeSchemaInfo=_op_schema.RuntimeSchemaInfo,
        redistribute_costs=generate_redistribute_costs,
        register_strategy=DTensor._op_dispatcher.sharding_propagator.register_op_strategy,
    )
