"""The host function and the device function that the DSL compiles for a spec."""

from inspect import Parameter, Signature
from typing import Any

from cutlass import Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from ...specs.arguments import Argument, bind, signature
from ...specs.base import Spec
from .kernel import kernel_class


def _placeholder(argument: Argument) -> Any:
    if argument.length is not None:
        return (Int64(0),) * argument.length
    return {int: Int32, float: Float32}.get(argument.hint, Int64)(0)


def entry_point(spec: Spec) -> tuple[Any, ...]:
    """The host function, and placeholders for all its arguments."""
    implementation, (alone, together) = kernel_class(spec), signature(spec)
    names: list[str] = []

    def on_device(maps: tuple[GridConstant[TensorMap], ...], packed: tuple) -> None:
        implementation(bind(spec, packed)).run(dict(zip(names, maps, strict=True)))

    device_function = cute.kernel(preprocess=False)(on_device)
    device_function.set_name_prefix(
        spec.profiler_name, remove_cutlass_symbol=True, keep_mangled_name=False
    )

    def on_host(*given: Any, **named: Any) -> None:
        _, *packed, stream = *given, *named.values()
        kernel = implementation(bind(spec, tuple(packed)))
        maps, launch = kernel.tensor_maps(), kernel.launch()
        names[:] = maps
        limit = {"max_number_threads": (launch.max_threads, 1, 1)} if launch.max_threads else {}
        device_function(tuple(maps.values()), tuple(packed)).launch(
            grid=launch.grid,
            block=launch.threads,
            cluster=None if launch.cluster is None else (launch.cluster, 1, 1),
            smem=launch.shared_bytes,
            min_blocks_per_mp=launch.ctas_per_sm,
            preferred_smem_carveout=-1,  # the driver's choice, so that compiling asks no GPU
            stream=stream,
            use_pdl=True,
            **limit,
        )

    placeholders = (
        cute.runtime.make_fake_tensor(Float32, (cute.sym_int(),), (1,), assumed_align=4),
        *map(_placeholder, alone),
        tuple(map(_placeholder, together)),
        cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True),
    )
    kind = Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter(f"argument_{index}", kind) for index in range(len(placeholders))]
    on_host.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return cute.jit(preprocess=False)(on_host), *placeholders
