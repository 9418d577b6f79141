"""Trains a tiny random model of every causal-LM type in transformers, and says how each one fared.

    python benchmarks/architectures.py RESULTS.jsonl [TYPE ...] [--dtype bfloat16]

Finished types are kept in the file, so a stopped sweep carries on. Named types are run again. It fails if a
model neither trains with the log-probs of its own forward pass nor is refused before training.
"""

import argparse
import collections
import contextlib
import io
import json
import logging
import multiprocessing
import string
import sys
import tempfile
import traceback
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from offbeat.config import load_config
from offbeat.errors import InputError
from offbeat.models.wrappers import auto_class
from offbeat.trainer import launch

MOST_GAP, MOST_WEIGHTS, SECONDS = {"float32": 1e-3, "bfloat16": 0.1}, 50e6, 120
VOCABULARY = ["<unk>", "<s>", "</s>", *string.digits, *string.ascii_letters, *" \n+-?=.:"]
LAYERS = 4
# Windows are longer than the start-up check's trial and shorter than the prompts, as a real model's may be.
WINDOW = 48
SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width output_embedding_size input_embedding_size",
    96: "intermediate_size ffn_dim d_ff n_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner "
    "intermediate_size_mlp dense_intermediate_size dim_ff mlp_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size q_lora_rank kv_lora_rank global_head_dim",
    16: "head_dim dim_head d_head kv_channels v_head_dim swa_head_dim qk_nope_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim hidden_size_per_layer_input mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size mamba_d_head mamba_head_dim",
    8: "rotary_dim qk_rope_head_dim mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
}
TINY: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split()}
TINY |= dict.fromkeys(
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth"),
    LAYERS,
)
TINY |= dict.fromkeys(
    ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size"), WINDOW
)
TINY |= dict.fromkeys(
    ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size", "attention_hidden_size"), 128
)
TINY |= {"max_position_embeddings": 256, "n_positions": 256, "num_kv_shared_layers": 0}
FIXED = {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "is_decoder": True,
    "initializer_range": 0.1,
}
# What the rules above do not guess.
ALTERNATING = ["linear_attention", "full_attention"] * 2
# With few heads, many of an indexer's scores are exactly 0, and sampling and scoring break the ties differently.
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 48}
INDEXER |= {"indexer_compress_ratio": 4}
SPECIAL: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_local_experts": 8, "num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": ALTERNATING},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": None, "kv_source_layers": None},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"initializer_range": 0.02},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16], "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
} | {kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")}


def shrunk(default: Any) -> dict[str, Any]:
    """Give the settings that make a config tiny, and keep each kind of layer that it has."""
    known, settings = vars(default), {}
    layers = getattr(default, "num_hidden_layers", None)
    for name, value in known.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = shrunk(value) | {"model_type": value.model_type}
        elif name in FIXED:
            settings[name] = FIXED[name]
        elif name in TINY and (type(value) is int or (value is None and "expert" in name)):
            settings[name] = TINY[name]
        elif isinstance(value, list) and len(value) == layers:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = (value[:LAYERS] + kinds * LAYERS)[: max(LAYERS - len(kinds), 0)] + kinds[:LAYERS]
    if "kv_lora_rank" in settings:  # latent attention has as many key heads as query heads
        settings |= {
            name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in known
        }
    return settings | SPECIAL.get(default.model_type, {})


def build(kind: str) -> Any:
    """Build a model with its vision tower if it has one and that works, and otherwise its text model alone."""
    default = transformers.CONFIG_MAPPING[kind]()
    with contextlib.suppress(Exception):
        return build_from(type(default)(**shrunk(default)))
    text = default.get_text_config()
    return build_from(type(text)(**shrunk(text)))


def build_from(architecture: Any) -> Any:
    with torch.device("meta"):
        weights = auto_class(architecture).from_config(architecture).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = auto_class(architecture).from_config(architecture, attn_implementation="eager").float().eval()
    if not own_logprobs(model, list(range(3, 70)), [5, 6]).isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def save_tokenizer(folder: Path) -> None:
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


@torch.no_grad()
def own_logprobs(model: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens]


def text_hash(completions: list[str], **columns: Any) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def outcome(kind: str, dtype: str, folder: Path) -> dict[str, Any]:
    try:
        model = build(kind)
        model.save_pretrained(folder / "model")
        save_tokenizer(folder / "model")
    except Exception as error:
        return {"outcome": "not built", "why": first_line(error)}
    prompts = [{"prompt": (string.ascii_letters * 2)[i % 2 : 55 + 7 * i]} for i in range(4)]
    settings = {"model": str(folder / "model"), "output": str(folder / "run"), "data": {"train": prompts}}
    settings |= {"reward": text_hash, "steps": 2, "device": "cpu", "dtype": dtype, "optim": {"lr": 1e-4}}
    log = io.StringIO()
    logging.getLogger("offbeat").handlers = [logging.StreamHandler(log)]
    try:
        run = launch.start(
            load_config(settings, {"rollout": {"prompts": 2, "group_size": 2, "max_tokens": 6}})
        )
    except Exception as error:
        metrics = folder / "run/metrics.jsonl"
        if isinstance(error, InputError) and not (metrics.exists() and metrics.read_text()):
            return {"outcome": "refused", "why": str(error).replace(str(folder / "model"), kind)[:300]}
        return {"outcome": "failed", "why": first_line(error), "where": traceback.format_exc()[-1500:]}
    gaps = [row["sampler_gap"] for row in run.metrics] + [
        float(
            (own_logprobs(model, row["prompt_ids"], row["token_ids"]) - torch.tensor(row["logprobs"]))
            .abs()
            .mean()
        )
        for row in run.rollouts()
        if row["step"] == 0 and dtype == "float32"  # in bf16 its weights and its routing differ from these
    ]
    path = json.loads((run.path / "run.json").read_text())["speed_path"]
    why = log.getvalue().partition("which is slower, because ")[2].partition("\n")[0]
    if not all(gap < MOST_GAP[dtype] for gap in gaps) or not all(row["grad_norm"] > 0 for row in run.metrics):
        return {"outcome": "failed", "why": f"on the {path} path it has no gradient, or gaps of {gaps}"}
    return {"outcome": path, "why": why, "gap": max(gaps)}


def measure(kind: str, dtype: str) -> dict[str, Any]:
    noise = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(noise),
        contextlib.redirect_stdout(noise),
    ):
        return outcome(kind, dtype, Path(folder))


def in_a_fork(kind: str, dtype: str) -> dict[str, Any]:
    """A fork has everything imported and compiled already, and takes a crash or a hang with it."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(measure, [kind, dtype]).get(SECONDS)
        except multiprocessing.TimeoutError:
            return {"outcome": "failed", "why": f"it crashed, or took over {SECONDS} s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--dtype", choices=MOST_GAP, default="float32", help="give each its own file")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal language model of the type {min(unknown)}")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with arguments.results.open("a+") as file:
        file.seek(0)
        found = {row["type"]: row for row in map(json.loads, file)}
        if kinds := arguments.types or [
            kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in found
        ]:
            measure("llama", arguments.dtype), measure("qwen3_next", arguments.dtype)
        for kind in kinds:
            found[kind] = {"type": kind} | in_a_fork(kind, arguments.dtype)
            print(json.dumps(found[kind]), file=file, flush=True)
    by_outcome = collections.defaultdict(list)
    for row in found.values():
        by_outcome[row["outcome"]].append(row)
    for name, rows in sorted(by_outcome.items()):
        print(f"\n{len(rows)} {name}, with transformers {transformers.__version__}")
        for row in rows:
            print(f"  {row['type']:28}{row['why']}")
    sys.exit("failed" in by_outcome)


if __name__ == "__main__":
    main()
