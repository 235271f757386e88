"""Sweeps GEMM sizes against cuBLAS, and checks the cost model against the best of its plans."""

import argparse
import itertools
import json
from functools import partial
from pathlib import Path
from unittest import mock

import cases
import torch
from products import flops, operands, over
from timing import compare

import torch_hopper
from torch_hopper.runtime.plan_cache import forget_calls
from torch_hopper.specs.gemm import rules


def sizes(text):
    """One size, or FIRST:LAST:STEP with both ends included."""
    first, *rest = map(int, text.split(":"))
    last, step = rest or (first, 1)
    return range(first, last + 1, step)


def with_plan(plan, call):
    forget_calls()
    with mock.patch.object(rules, "choose", return_value=plan):
        return call()


def forced_plans(calls):
    forget_calls()
    with mock.patch.object(rules, "choose", wraps=rules.choose) as spy:
        calls[0]()
    return {
        f"{plan.spec.tile} {plan.raster}": [partial(with_plan, plan, call) for call in calls]
        for plan in rules.plans(*spy.call_args.args)
    }


def measure(case, every_plan):
    pairs = operands(case)
    contenders = {"cublas": over(pairs, torch.mm), "hopper": over(pairs, torch_hopper.gemm)}
    forced = forced_plans(contenders["hopper"]) if every_plan else {}
    rates = {name: flops(*case) / ms / 1e9 for name, ms in compare(contenders | forced).items()}
    best = max(forced, key=rates.get, default="")
    shown = {name: rates[name] for name in contenders} | (
        {"best plan": rates[best]} if best else {}
    )
    print(case.name, *(f"{name}={rate:.4g}" for name, rate in shown.items()), best, flush=True)
    return shown


def plot(results, path):
    from matplotlib.figure import Figure

    axis = max("mnk", key=lambda name: len({getattr(case, name) for case in results}))
    figure = Figure(layout="tight")
    axes = figure.add_subplot(
        xlabel=axis.upper(), ylabel="TFLOP/s", title=torch.cuda.get_device_name()
    )
    for name in next(iter(results.values())):
        axes.plot(
            [getattr(case, axis) for case in results],
            [r[name] for r in results.values()],
            ".-",
            label=name,
        )
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "mnk":
        parser.add_argument(f"--{name}", type=sizes, default="4096", help=sizes.__doc__)
    parser.add_argument("--layout", choices=["nt", "nn", "tn", "tt"], default="nt")
    parser.add_argument(
        "--every-plan", action="store_true", help="also force each tile, cluster and split"
    )
    parser.add_argument("--plot", type=Path, help="an image to write; needs matplotlib")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    shapes = itertools.product(arguments.m, arguments.n, arguments.k, [arguments.layout])
    results = {
        case: measure(case, arguments.every_plan) for case in itertools.starmap(cases.Gemm, shapes)
    }
    if arguments.json:
        arguments.json.write_text(json.dumps({case.name: rates for case, rates in results.items()}))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
