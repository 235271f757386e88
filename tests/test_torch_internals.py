"""Each private name of PyTorch still does what we use it for. Run this first on a new release."""

from contextlib import nullcontext

import pytest
import torch
from torch import DispatchKey, DispatchKeySet
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.utils.flop_counter import FlopCounterMode

from torch_hopper import _torch_internals as internals


def leaf():
    return torch.ones(2, requires_grad=True)


def seen_in_backward(read, **options):
    x, seen = leaf(), []
    x.register_hook(lambda grad: seen.append(read(grad)))
    torch.autograd.grad(x * 2, x, options.pop("grad", torch.ones(2)), **options)
    return seen[0]


def seen_in_transform(transform, read):
    seen = []
    transform(lambda x: seen.append(read()) or x.sum())(torch.ones(2))
    return seen[0]


def test_a_layout_guard_sees_each_change_of_a_signature():
    x = torch.ones(2, 2)
    check = internals.layout_guard(x, x)
    assert check(x, torch.zeros(2, 2))
    others = x.T, x[:1], x.double(), x.to("meta"), x.clone().requires_grad_(), None
    assert not any(check(x, other) for other in (*others, torch.nn.Parameter(x, False)))


@pytest.fixture
def library():
    library = torch.library.Library("internals", "FRAGMENT")
    library.define("scaled(Tensor x, Tensor? unused=None, *, float by=2.0) -> Tensor")
    library.impl("scaled", lambda x, unused=None, by=2.0: x * by, "CompositeExplicitAutograd")
    yield library
    internals.remove_library(library)
    assert not hasattr(torch.ops.internals, "scaled")


def test_clamps_gradient_at_its_bound():
    x = leaf()
    for clamped in (x.clamp(max=1.0), x.clamp(-1.0, 1.0), -(-x).clamp(-1.0, 1.0)):
        (gradient,) = torch.autograd.grad(clamped.sum(), x)
        assert gradient.tolist() == [internals.CLAMP_HAS_GRADIENT_AT_BOUND] * 2


def test_packs_saved_tensors():
    with torch.autograd.graph.save_on_cpu():
        assert internals.packs_saved_tensors()
    assert not internals.packs_saved_tensors()


def test_shares_storage():
    x = torch.ones(2)
    assert not internals.shares_storage(x)
    product = leaf() * x.detach()
    assert internals.shares_storage(x)
    product.sum().backward()
    assert not internals.shares_storage(x)


def test_assert_async():
    internals.assert_async(torch.tensor(True), "never shown")
    with pytest.raises(RuntimeError, match="our words"):
        internals.assert_async(torch.tensor(False), "our words")


def test_switching_autocast_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        for region in (
            lambda: internals.excluding(DispatchKeySet(DispatchKey.AutocastCPU)),
            internals.without_autocast,
        ):
            with region():
                assert (x @ x).dtype == torch.float32
            assert (x @ x).dtype == torch.bfloat16


def test_einsum_gives_a_view():
    x = leaf()
    assert internals.base_of(internals.einsum("...->...", (x,))) is internals.base_of(x) is x


@pytest.mark.gpu
def test_einsum_reaches_autocasts_cache():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        first, second = (internals.base_of(internals.einsum("...->...", (weight,))) for _ in "12")
    assert first is second and first.dtype == torch.bfloat16


def test_any_requires_grad_looks_into_lists_and_past_other_values():
    assert internals.any_requires_grad(None, 1.0, "text", [torch.ones(1), leaf()])
    assert not internals.any_requires_grad(None, 1.0, [3], [], torch.ones(1))


def test_what_a_backward_knows_of_itself():
    assert seen_in_backward(lambda _: internals.backward_keeps_graph(), retain_graph=True)
    assert not seen_in_backward(lambda _: internals.backward_keeps_graph())
    assert seen_in_backward(internals.is_last_backward)
    assert not seen_in_backward(internals.is_last_backward, retain_graph=True)
    assert not seen_in_backward(internals.is_last_backward, create_graph=True, retain_graph=False)
    assert not seen_in_backward(
        internals.is_last_backward, grad=torch.eye(2), is_grads_batched=True
    )


def test_which_gradients_have_their_values_in_memory():
    x = torch.ones(2, dtype=torch.complex64)
    assert internals.are_dense([x.imag, None])
    assert not internals.are_dense([x.conj().imag]) and not internals.are_dense([x.to_sparse()])


def test_a_running_profiler_is_known():
    with torch.profiler.profile():
        assert internals.is_profiled()
    assert not internals.is_profiled()


def test_what_watches_each_op():
    assert not (internals.is_watched() or internals.are_transforms_active())
    for transform in (torch.vmap, torch.func.grad):
        assert seen_in_transform(transform, internals.are_transforms_active)
        assert seen_in_transform(transform, internals.is_watched)
    for region in (
        lambda: FlopCounterMode(display=False),
        lambda: torch.autograd.set_detect_anomaly(True),
        forward_ad.dual_level,
    ):
        with region():
            assert internals.is_watched()
            assert internals.in_dual_level() == (region is forward_ad.dual_level)


def test_the_forward_of_an_autograd_function_is_told_from_no_grad():
    class Reading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with internals.outer_transforms_recording():
                is_recorded = (x * 2).requires_grad and not internals.is_in_autograd_function()
            return internals.is_in_autograd_function(), is_recorded

    assert Reading.apply(leaf()) == (True, True)
    for region in (nullcontext, torch.no_grad, torch.inference_mode):
        with region():
            assert not internals.is_in_autograd_function()


def test_a_bare_node_at_the_autograd_key(library):
    """As `register_gradient` makes them. It returns more Nones than there are inputs."""
    op, seen = torch.ops.internals.scaled.default, []

    def forward(ctx, x, keys):
        ctx.to_save = (x,)
        with internals.outer_transforms_recording():
            return internals.redispatch_below_autograd(op, keys, (x,), {"by": 3.0})

    def backward(ctx, grad):
        return grad * ctx.factor * ctx.saved_tensors[0], None, None, None

    def kernel(keys, *args, **options):
        seen.append((keys.raw_repr(), len(args)))
        with internals.enable_single_level_autograd_function():
            return apply(args[0], keys)

    apply = internals.bare_apply("Scaled", forward, backward, factor=5.0, apply=backward)
    library.impl(op, kernel, "Autograd", with_keyset=True)
    x = leaf()
    out = op(x, None)
    assert seen == [(DispatchKeySet(DispatchKey.CPU).add(DispatchKey.AutogradCPU).raw_repr(), 1)]
    assert out.tolist() == [3, 3] and out.grad_fn.name() == "ScaledBackward"
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [5, 5]
    assert torch.func.grad(lambda x: op(x).sum())(x).tolist() == [5, 5]


def test_a_schema(library):
    op = torch.ops.internals.scaled.default
    assert internals.positional_names(op) == ["x", "unused"]
    assert internals.schema_of(op).arguments[-1].default_value == 2.0


def test_settings_are_read():
    assert internals.sm_carveout() is None and not internals.is_deterministic()
    torch._C._set_sm_carveout_experimental(8)
    torch.use_deterministic_algorithms(True)
    try:
        assert internals.sm_carveout() == 8 and internals.is_deterministic()
    finally:
        torch._C._set_sm_carveout_experimental(None)
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not torch.version.cuda, reason="only a build for CUDA has them")
def test_no_name_for_the_gpu_has_fallen_back_to_its_stand_in():
    names = internals.current_gpu, internals.current_stream_handle, internals.is_capturing
    assert not any(isinstance(function, type) for function in names)
    assert callable(internals.allocator(torch.device("cuda")))


@pytest.mark.gpu
def test_the_gpu_and_its_stream():
    x, stream = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    assert internals.current_gpu() == x.device.index and not internals.is_capturing()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        seen = internals.is_capturing(), internals.current_stream_handle(x.device.index)
        x += 1
    assert seen == (True, stream.cuda_stream)


def test_the_allocator(device):
    new = internals.allocator(torch.device(device))((2, 3), (1, 4), torch.int8)
    assert (new.shape, new.stride(), new.dtype) == ((2, 3), (1, 4), torch.int8)
    assert new.device.type == device


def test_dispatch_modes_see_ops_but_where_they_are_switched_off():
    seen, x = [], torch.ones(2)

    class Seeing(internals.LightDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    with Seeing():
        with internals.outside_tracing():
            x.cos()
        with internals.without_torch_dispatch():
            x.exp()
        x.sin()
    x.tan()
    assert seen == [torch.ops.aten.sin.default]


def test_a_wrapper_has_properties_and_no_memory():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "intercepted"

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            return torch.tensor(7)

    wrapper = internals.wrapper_tensor(Wrapper, (2, 3), torch.int8, "cpu", strides=(1, 2))
    assert wrapper.sum() == "intercepted"
    with internals.without_torch_function():
        assert (wrapper.stride(), wrapper.dtype, wrapper.sum()) == ((1, 2), torch.int8, 7)
        with pytest.raises(RuntimeError, match="data pointer"):
            wrapper.data_ptr()
        internals.refuse_reading(wrapper, "our words")
        alias = torch.zeros(())
        alias.data = wrapper
        with pytest.raises(RuntimeError, match="our words"):
            alias + 1


def test_which_nodes_a_backward_runs():
    x, y, seen = leaf(), leaf(), []
    needed, other = x * 2, y * 2
    total = (needed + other).sum()
    total.register_hook(
        lambda _: seen.extend(internals.will_run(t.grad_fn) for t in (needed, other))
    )
    torch.autograd.grad(total, x)
    assert seen == [True, False]


def test_a_version_counts_edits():
    x = torch.ones(2)
    before = internals.version_of(x)
    x[:1].add_(1)
    assert internals.version_of(x) == before + 1


def test_trees():
    tree = [torch.ones(()), (None, {"a": 2})]
    assert internals.tree_leaves(tree)[1:] == [None, 2]
    assert internals.tree_map(bool, tree) == [True, (False, {"a": True})]
    assert internals.tree_map_only(torch.Tensor, float, tree) == [1.0, (None, {"a": 2})]


def test_fake_tensors():
    with FakeTensorMode():
        fake = torch.ones(2)
    assert internals.is_fake(fake) and not internals.is_fake(torch.ones(2, device="meta"))
    assert not internals.is_plain_fake(torch.ones(2))

    def backend(graph, inputs):
        values = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        assert list(map(internals.is_plain_fake, values)) == [True]
        return graph

    torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)(torch.ones(2))


def test_what_dynamo_runs_and_does_not_trace():
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    constant = internals.constant_result(lambda: is_traced())
    never = internals.never_compiled(lambda: is_traced())
    compiled = torch.compile(lambda x: (x + 1, is_traced(), constant(), never()), backend="eager")
    assert compiled(torch.ones(1))[1:] == (True, False, False)


def test_dynamo_makes_no_frame_of_a_skipped_function_or_its_callees():
    def callee(x):
        return x + 1, torch.compiler.is_dynamo_compiling()

    def skipped(x):
        return callee(x)

    assert not torch.compile(internals.skipped_by_dynamo(skipped), backend="eager")(leaf())[1]


def test_the_variables_of_a_traced_frame_are_read_assigned_and_guarded():
    layer, seen = torch.nn.Identity(), []

    def identity(x):
        return x

    def inspect(context):
        tracing = internals.Tracing(context)
        assert tracing.value_of("module") is layer and tracing.value_of("callee") is identity
        assert tracing.is_input("module") and not tracing.is_input("offset")
        assert (id(layer), "edited") in tracing.pending_writes()
        tracing.assign("offset", len(layer.label))
        tracing.guard("module", lambda module: module.label, layer.label)
        seen.append(layer.label)

    @torch.compile(backend="eager", fullgraph=True)
    def function(module, callee, x):
        offset, module.edited = 0, True
        internals.while_tracing()(inspect)
        return callee(x) + offset

    for layer.label in ("a", "a", "abc"):
        assert function(layer, identity, torch.zeros(())) == len(layer.label)
    assert seen == ["a", "abc"]


def test_the_memory_budget_of_the_process_and_of_a_region():
    def budget(x):
        return x + internals.activation_memory_budget()

    def in_region(x):
        with torch.autograd.graph.region_activation_memory_budget(0.25):
            return budget(x)

    assert internals.activation_memory_budget() == 1
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert torch.compile(budget, backend="eager", fullgraph=True)(torch.zeros(())) == 0.5
    if hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        assert torch.compile(in_region, backend="eager", fullgraph=True)(torch.zeros(())) == 0.25


def test_inductor_takes_a_mode_and_options():
    backend = internals.inductor("reduce-overhead", {"fallback_by_default": True})
    assert backend.config == {"triton.cudagraphs": True, "fallback_by_default": True}


def test_where_a_module_keeps_its_attributes():
    layer = torch.nn.BatchNorm1d(1)
    parent, (parameters, buffers) = torch.nn.Sequential(layer), internals.TENSOR_TABLES
    assert internals.children_of(parent) == vars(parent)[internals.CHILDREN] == {"0": layer}
    assert vars(layer)[parameters]["weight"] is layer.weight
    assert vars(layer)[buffers]["running_mean"] is layer.running_mean


def test_where_the_python_functions_of_tensors_are_defined():
    functions = torch.Tensor.split, torch.split, torch.nn.functional.silu
    assert tuple(function.__module__ for function in functions) == internals.TENSOR_FUNCTION_MODULES


def test_every_hook_of_a_call_is_noticed():
    layer = torch.nn.Linear(1, 1)
    kinds = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"
    for kind in kinds:
        for owner, prefix in ((layer, "register_"), (modules, "register_module_")):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(modules, "_global_is_full_backward_hook", None)
                with getattr(owner, prefix + kind)(print):
                    assert internals.has_hooks(layer)
                    assert sum(len(x[key]) for x, key in internals.hook_tables(layer)) == 1
            assert not internals.has_hooks(layer)
    call = torch.nn.Module._call_impl.__code__
    assert len({name for name in call.co_names if name.endswith("_hooks")}) == 2 * len(kinds)


def test_hooks_are_removed_without_their_handles():
    layer = torch.nn.Identity()
    layer.register_forward_pre_hook(print, with_kwargs=True)
    layer.register_forward_hook(print, with_kwargs=True, always_call=True)
    layer.register_forward_hook(max)
    internals.remove_forward_hooks(layer, lambda hook: hook is print)
    assert [list(x.values()) for x in vars(layer).values() if isinstance(x, dict) and x] == [[max]]


def test_a_wrapped_call_is_no_hook():
    layer = torch.nn.Identity()
    internals.wrap_calls(layer, lambda call: lambda x: 2 * call(x))
    assert layer(1) == 2 and not internals.has_hooks(layer)


def test_the_strategies_of_dtensor_are_built_as_we_build_them():
    """`sharded_checks.py` runs them."""
    parts = internals.dtensor()
    strategy = parts.OpStrategy([parts.OpSpec((None,), ["input"], [[1.0]])]).strategies[0]
    assert (strategy.input_specs, strategy.redistribute_cost) == (["input"], [[1.0]])
    key = parts.RuntimeSchemaInfo(0, ["option"], needs_pytree=True)
    assert (key.static_argnum, key.static_kwargkey) == (0, ["option"])


def test_a_guard_of_layouts_notices_all_but_values_and_addresses():
    is_unchanged = internals.layout_guard(x := torch.ones(2, 2))
    assert is_unchanged(torch.zeros(2, 2))
    others = x.T, x[:1], x.half(), x.to("meta"), x.to_sparse(), torch.nn.Parameter(x, False)
    assert not any(map(is_unchanged, others))
