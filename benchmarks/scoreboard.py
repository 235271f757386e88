"""Times our ops beside their peers, as a table and as JSON. Rates are TFLOP/s or TB/s."""

import argparse
import json
import statistics
from pathlib import Path

import attention
import convolutions
import norms
import other_gemms
import products
import rough
import torch

FAMILIES = {
    family.__name__: family
    for family in (
        *(
            attention.paper,
            attention.models,
            attention.ragged,
            attention.options,
            attention.fp8_attention,
            attention.wide_heads,
            attention.decode,
        ),
        *(products.gemm, products.grouped, products.linear_act, products.gemm_list),
        *(products.gemm_8bit, products.fp8_linear, products.quantize, norms.norm, norms.add_norm),
        *(rough.crowded, rough.attention, rough.sizes),
        *(other_gemms.fp32, other_gemms.sparse, other_gemms.back_to_back, other_gemms.green),
        *(products.one_wave, products.adamw, products.quantized),
        *(convolutions.conv, convolutions.group_norm),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=FAMILIES,
        default=list(FAMILIES),
        metavar="FAMILY",
        help=", ".join(FAMILIES),
    )
    parser.add_argument("--peers", type=Path, help="the folder that record_peers.py wrote")
    parser.add_argument("--json", type=Path, help="where to write the rates")
    arguments = parser.parse_args()
    torch._dynamo.config.recompile_limit = 64
    torch._functorch.config.donated_buffer = False
    groups = {}
    for family in arguments.only:
        for contest in FAMILIES[family](arguments.peers):
            group = f"{family} {contest.group}"
            rates = groups.setdefault(group, {})[contest.case] = contest.measure()
            print(
                f"{group:18} {contest.case:44}",
                *(f"{k}={v:.4g}" for k, v in rates.items()),
                flush=True,
            )
            if arguments.json:
                arguments.json.write_text(
                    json.dumps({"device": torch.cuda.get_device_name(), **groups})
                )
    for group, results in groups.items():
        ratios = [rates["ratio"] for rates in results.values()]
        print(
            f"{group}: {statistics.geometric_mean(ratios):.3f} of the best peer,",
            f"worst {min(ratios):.3f}",
        )


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):  # graphs cannot be captured on the default one
        main()
