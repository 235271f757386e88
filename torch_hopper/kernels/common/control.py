"""Run-time control flow.

Kernels are traced as plain Python, so a bare `if` or `for` is always decided at compile time.
What the GPU decides is spelt `with when(...)`, `with repeat_while(...)` or `for ... in loop(...)`,
and a value that changes across those lives in a `Var`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import Boolean, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf
from cutlass.cutlass_dsl import LoopUnroll, as_numeric

Value = Any
"""A traced scalar, or a Python number standing in for one."""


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
