"""All that kernels take from the CuTe DSL. The tests' CPU back end stands in for this one module.

Kernels are traced as plain Python, so a bare `if` or `for` is always decided at compile time.
What the GPU decides is spelt `with when(...)`, `with repeat_while(...)` or `for ... in loop(...)`,
and a value that changes across those lives in a `Var`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cutlass import Boolean, Float16, Float32, Float64, Int8, Int32, Int64, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, math, scf
from cutlass.cutlass_dsl import LoopUnroll, as_numeric
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

Value = Any
"""A traced scalar, or a Python number standing in for one."""
_CONSTRAINTS = {Float32: "f", Float64: "d", Int32: "r", Uint32: "r", Int64: "l", Boolean: "b"}
_SWIZZLES = {128: TensorMapSwizzle.s128b, 64: TensorMapSwizzle.s64b, 32: TensorMapSwizzle.s32b}


def _entry_block() -> ir.Block:
    block = ir.InsertionPoint.current.block
    while not block.owner.operation.name.endswith(("kernel", "func")):
        block = block.owner.operation.block
    return block


class Var:
    """A register that can be assigned inside run-time control flow."""

    def __init__(self, initial: Value) -> None:
        initial = as_numeric(initial)
        self._type = type(initial)
        # Only slots of the entry block are promoted to registers.
        with ir.InsertionPoint.at_block_begin(_entry_block()):
            one = Int32(1).ir_value()
            self._slot = llvm.alloca(llvm.PointerType.get(), one, self._type.mlir_type)
        self.set(initial)

    def get(self) -> Value:
        return self._type(llvm.load(self._type.mlir_type, self._slot))

    def set(self, value: Value) -> None:
        llvm.store(self._type(value).ir_value(), self._slot)

    def add(self, amount: Value) -> None:
        self.set(self.get() + amount)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.yield_([])


def either(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    branch = scf.IfOp(Boolean(condition).ir_value(), has_else=True)
    for block, body in ((branch.then_block, then), (branch.else_block, otherwise)):
        with ir.InsertionPoint(block):
            body()
            scf.yield_([])


def loop(start: Value, stop: Value, step: Value = 1) -> Iterator[Value]:
    """A run-time `range` that is never unrolled."""
    op = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    op.attributes["loop_annotation"] = LoopUnroll(count=1)
    with ir.InsertionPoint(op.body):
        yield Int32(op.induction_variable)
        scf.yield_([])


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(op.after.blocks.append()):
        yield
        scf.yield_([])


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    dtype = type(as_numeric(if_false if isinstance(if_true, int | float) else if_true))
    operands = Boolean(condition), dtype(if_true), dtype(if_false)
    return dtype(arith.select(*(operand.ir_value() for operand in operands)))


def minimum(a: Value, b: Value) -> Value:
    return Int32(arith.minsi(Int32(a).ir_value(), Int32(b).ir_value()))


def maximum(a: Value, b: Value) -> Value:
    return Int32(arith.maxsi(Int32(a).ir_value(), Int32(b).ir_value()))


def math_function(name: str, *operands: Value) -> Value:
    """Of CUDA's math library, which PyTorch calls too. `name` is that in MLIR's `math`, or remf."""
    function = arith.remf if name == "remf" else getattr(math, name)
    return type(operands[0])(function(*(operand.ir_value() for operand in operands)))


def instruction(
    text: str,
    *inputs: Value,
    outputs: Sequence[type] = (),
    updated: Sequence[Value] = (),
    pure: bool = False,
) -> list[Value]:
    """Emit `text`, whose operands `$0`, `$1`, ... are the outputs, then `updated`, then the inputs.

    Returns the outputs and the updated values. Unless `pure`, it keeps its place in the program.
    """
    tied = [as_numeric(value) for value in updated]
    operands = [as_numeric(value) for value in inputs]
    types: list[Value] = [*outputs, *map(type, tied)]
    constraints = [f"={_CONSTRAINTS[dtype]}" for dtype in types]
    constraints += [_CONSTRAINTS[type(value)] for value in operands]
    constraints += map(str, range(len(outputs), len(types)))
    fields = [dtype.mlir_type for dtype in types]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(fields) if len(fields) > 1 else next(iter(fields), None),
        [value.ir_value() for value in operands + tied],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [types[0](result)]
    return [t(llvm.extractvalue(t.mlir_type, result, [i])) for i, t in enumerate(types)]


def thread_index(axis: int = 0) -> Value:
    return cute.arch.thread_idx()[axis]


def cta_index(axis: int = 0) -> Value:
    return cute.arch.block_idx()[axis]


def cta_count() -> Value:
    return cute.arch.grid_dim()[0]


def shared_base() -> Value:
    """The address of the CTA's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Int8, 1024).toint())


def set_register_limit(count: int, rises: bool) -> None:
    """For each thread of this warpgroup."""
    (cute.arch.setmaxregister_increase if rises else cute.arch.setmaxregister_decrease)(count)


def tensor_map(
    address: Value,
    extents: Sequence[Value],
    strides: Sequence[Value],
    box: Sequence[Value],
    steps: Sequence[Value] | None = None,
) -> TensorMap:
    """On the host: the TMA descriptor of a tensor of 16-bit units, innermost dimension first.

    `strides` counts bytes and leaves the innermost out. The swizzle is as wide as the box.
    With `steps`, TMA moves only every so many of the elements that the box spans.
    """
    return create_tensor_map_tiled(
        address,
        Float16,
        list(extents),
        [Int64(stride) >> 4 for stride in strides],
        list(box),
        traversal_strides=steps,
        swizzle=_SWIZZLES[2 * box[0]],
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


def map_address(descriptor: TensorMap | Value) -> Value:
    if isinstance(descriptor, Int64):
        return descriptor
    return Int64(llvm.ptrtoint(Int64.mlir_type, descriptor.get_ptr().ir_value()))
