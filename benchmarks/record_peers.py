"""Compile FlashAttention-4 and QuACK for every case, on a machine without a GPU.

Both compile at first call, so neither runs where the CuTe DSL is absent. This script calls them on
fake tensors, exports each kernel and notes each launch; replay.py repeats the launches.

    pip install --no-deps --target SITE flash-attn-4==4.0.0b43 quack-kernels==0.6.5 einops triton
    PYTHONPATH=SITE python record_peers.py OUT_DIR    # about three minutes
"""

import hashlib
import importlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ.update(
    CUTE_DSL_ARCH="sm_90a",
    FLASH_ATTENTION_ARCH="sm_90",
    FLASH_ATTENTION_NUM_SMS="132",
    QUACK_ARCH="90",
    QUACK_CACHE_ENABLED="0",
)

import cases
import torch
from cutlass import cute
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

OUT = Path(sys.argv[1])
SM_COUNT = 132
aten = torch.ops.aten


class Plan(TorchDispatchMode):
    """The launches of one peer call, with tensors written as views of named buffers."""

    current: "Plan"

    def __init__(self, **tensors):
        super().__init__()
        self.steps, self.buffers, self.names, self.alive = [], {}, {}, []
        self.tensors = {name: self.encode(tensor) for name, tensor in tensors.items()}
        Plan.current = self

    def encode(self, value):
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            self.alive.append(value)
            buffer = self.names.setdefault(storage._cdata, str(len(self.names)))
            self.buffers[buffer] = storage.nbytes()
            return {
                "buffer": buffer,
                "dtype": str(value.dtype).removeprefix("torch."),
                "view": [value.shape, value.stride(), value.storage_offset()],
            }
        if isinstance(value, tuple | list):
            return [self.encode(item) for item in value]
        return getattr(value, "value", value)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.zeros, aten.zeros_like, aten.zero_):
            self.steps.append(["zero", self.encode([result])])
        elif op.overloadpacket is aten._to_copy:
            self.steps.append(["copy", self.encode([result, args[0]])])
        elif op is aten.sum.dim_IntList:
            self.steps.append(["sum", self.encode([result, *args[:2]])])
        elif isinstance(result, torch.Tensor) and not op.is_view and "empty" not in op.name():
            raise NotImplementedError(f"cannot replay {op}")
        return result

    def save(self, name, **results):
        self.tensors.update({key: self.encode(value) for key, value in results.items()})
        assert any(step.endswith(".so") for step, _ in self.steps), f"{name} launched nothing"
        plan = {"buffers": self.buffers, "tensors": self.tensors, "steps": self.steps}
        (OUT / f"{name.replace(':', '_')}.json").write_text(json.dumps(plan))
        print(name, flush=True)


def compile_and_export(*args, _compile=cute.compile, **kwargs):
    compiled = _compile(*args, **kwargs)
    obj = OUT / "kernel.o"
    compiled.export_to_c(str(obj), function_name="run")
    library = hashlib.sha256(obj.read_bytes()).hexdigest()[:12] + ".so"
    runtime = Path(cute.runtime.find_runtime_libraries(enable_tvm_ffi=False)[0]).parent
    static = runtime / "libcuda_dialect_runtime_static.a"
    subprocess.run(["cc", "-shared", "-o", OUT / library, obj, static], check=True)
    obj.unlink()
    signature = compiled.execution_args.signature
    parameters = [p for p in signature.parameters.values() if p.name != "stream"]

    def launch(*args):
        args = [*args, *(p.default for p in parameters[len(args) :])]
        Plan.current.steps.append([library, Plan.current.encode(args)])

    return launch


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def record_attention():
    from flash_attn.cute import interface

    interface.is_fake_mode = lambda: False
    for case in cases.ATTENTION:
        rows = (case.seq,) if case.packed else (case.batch, case.seq)
        inputs = {
            "q": empty(*rows, case.heads, case.dim),
            "k": empty(*rows, case.kv_heads, case.dim),
            "v": empty(*rows, case.kv_heads, case.dim_v),
        }
        q, k, v = inputs.values()
        options = {"causal": case.causal, "window_size_left": case.window}
        if case.packed:
            offsets = inputs["offsets"] = empty(len(cases.DOCUMENTS) + 1, dtype=torch.int32)
            options.update(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
            options.update(max_seqlen_q=max(cases.DOCUMENTS), max_seqlen_k=max(cases.DOCUMENTS))
        with Plan(**inputs) as plan:
            out, lse, *_ = interface._flash_attn_fwd(q, k, v, return_lse=True, **options)
        plan.save(f"fa4-fwd-{case.name}", out=out, lse=lse)
        dout = torch.empty_like(out)
        with Plan(**inputs, out=out, lse=lse, dout=dout) as plan:
            dq, dk, dv = interface._flash_attn_bwd(
                q, k, v, out, dout, lse, deterministic=case.deterministic, **options
            )
        plan.save(f"fa4-bwd-{case.name}", dq=dq, dk=dk, dv=dv)


def record_gemm():
    import quack.gemm

    quack.gemm.get_max_active_clusters = lambda size, **_: SM_COUNT // size
    tilings = {"pingpong": (128, 192, True), "cooperative": (128, 256, False)}
    for case, tiling in itertools.product(cases.GEMM, tilings):
        tile_m, tile_n, pingpong = tilings[tiling]
        a = empty(case.k, case.m).T if case.layout[0] == "t" else empty(case.m, case.k)
        b = empty(case.n, case.k).T if case.layout[1] == "t" else empty(case.k, case.n)
        out = empty(case.m, case.n)
        with Plan(a=a, b=b) as plan:
            quack.gemm.gemm(a, b.T, out, None, None, tile_m, tile_n, 2, 1, pingpong=pingpong)
        plan.save(f"quack-{tiling}-{case.name}", out=out)


def record_norm():
    norm = importlib.import_module("quack.rmsnorm")
    for rows, width in cases.NORM:
        x, weight, dout = empty(rows, width), empty(width), empty(rows, width)
        with Plan(x=x, weight=weight) as plan:
            out, _, rstd = norm.rmsnorm_fwd(x, weight, store_rstd=True)
        plan.save(f"quack-rms-fwd-{rows}x{width}", out=out, rstd=rstd)
        with Plan(x=x, weight=weight, dout=dout, rstd=rstd) as plan:
            dx = torch.empty_like(x)
            partials = empty(norm.get_sm_count(width, x.device), width, dtype=torch.float32)
            norm._rmsnorm_bwd(x, weight, dout, rstd, dx, partials)
            dweight = partials.sum(dim=0).to(weight.dtype)
        plan.save(f"quack-rms-bwd-{rows}x{width}", dx=dx, dweight=dweight)


if __name__ == "__main__":
    OUT.mkdir(parents=True, exist_ok=True)
    cute.compile = compile_and_export
    h100 = SimpleNamespace(multi_processor_count=SM_COUNT, major=9, minor=0)
    torch.cuda.get_device_properties = lambda device: h100
    torch.cuda.current_device = lambda: 0
    recorders = {"attention": record_attention, "gemm": record_gemm, "norm": record_norm}
    with FakeTensorMode():
        for family in sys.argv[2:] or recorders:
            recorders[family]()
