"""Tokens a second of `generate` on Llama-1B, with a dynamic cache and 32 left-padded prompts."""

import copy
import statistics

import torch
import transformers
from timing import elapsed_ms
from workloads import LLAMA_1B

import torch_hopper

BATCH, LONGEST, NEW_TOKENS, ROUNDS = 32, 256, 64, 3


def prompts(length):
    tokens = torch.randint(LLAMA_1B["vocab_size"], (BATCH, length))
    is_text = torch.arange(length) >= torch.linspace(0, length * 3 // 4, BATCH)[:, None]
    return {"input_ids": tokens, "attention_mask": is_text.long()}


def tokens_a_second(model, batch):
    options = {"do_sample": False, "use_cache": True, "eos_token_id": None, "pad_token_id": 0}
    ms = elapsed_ms(lambda: model.generate(**batch, max_new_tokens=NEW_TOKENS, **options))
    return 1000 * BATCH * NEW_TOKENS / ms


def main():
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # which would plan anew for each length
    config = transformers.AutoConfig.for_model(**LLAMA_1B)
    with torch.device("cuda"):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        # No length comes twice, so that no round finds the plans of an earlier one.
        batches = [prompts(LONGEST + NEW_TOKENS * (turn - 2)) for turn in range(ROUNDS + 1)]
    torch_hopper.optimize(ours := copy.deepcopy(plain))
    with torch.no_grad():
        expected, actual = (x(**batches[0], logits_to_keep=1).logits.float() for x in (plain, ours))
    assert (actual - expected).norm() < 0.1 * expected.norm(), "the logits differ"
    rates = [[tokens_a_second(model, batch) for model in (plain, ours)] for batch in batches]
    of_plain, of_ours = map(statistics.median, zip(*rates[1:], strict=True))
    print(f"plain {of_plain:.0f}, ours {of_ours:.0f} tokens a second: {of_ours / of_plain:.2f}")


if __name__ == "__main__":
    main()
