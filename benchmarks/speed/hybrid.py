"""Times a model with gated-delta layers on the tuned path and on the plain one."""

import functools
from pathlib import Path

import torch
import transformers

from benchmarks.speed.bench import Bench, per_step, print_table, succeeded
from benchmarks.speed.case import Case, Result

# This is Qwen3.5-0.8B's text model, with 8 of its 24 layers. Three in four are gated-delta layers.
SHAPE = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
SHAPE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}


@functools.cache
def random_model(folder: Path, tokenizer: str) -> str:
    """Save the model in bf16, as it is published, beside another model's tokenizer."""
    torch.manual_seed(0)
    architecture = transformers.Qwen3_5TextConfig(**SHAPE)
    transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def hybrid(bench: Bench, base: Case) -> None:
    def measure(case: Case) -> Result:
        return succeeded(
            bench.in_own_process(case.but(model=random_model(bench.scratch / "hybrid", base.model)))
        )

    results, title = {}, "4 × 8 × 96 on Qwen3.5-0.8B's shape, cut to eight layers"
    for name, path in (("tuned", "auto"), ("plain", "plain")):
        case = base.but(full_length=True, options={"speed.path": path})
        key = bench.key(case) | {"section": "hybrid"}
        results[name] = bench.remember(key, functools.partial(measure, case))
    rows = [
        [name, *(per_step(result, part) for part in ("seconds", "sampling", "learning")), result["peak_gib"]]
        for name, result in results.items()
    ]
    print_table(title, ["Path", "s/step", "Sampling", "Learning", "Peak GiB"], rows)
