"""Tiny random models with a real tokenizer, made on the spot."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from offbeat.algorithms import Objective
from offbeat.config import LearnerSettings, ModelSettings, SamplerSettings, load_config
from offbeat.inference import load_sampler
from offbeat.learner import LocalLearner
from offbeat.models import LanguageModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2
# In these, a row gets the same bits in any batch. That is not promised of AMX's bf16 kernels.
BATCH_INVARIANT = ["float32"] + ["bfloat16"] * (not torch.cpu._is_amx_tile_supported())
VOCABULARY = ["<unk>", "<s>", "</s>", *string.digits, *string.ascii_lowercase, *" \n+-?=.:"]
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
KINDS = {
    "llama": SHAPE,
    "qwen2": SHAPE | {"tie_word_embeddings": True},
    "qwen3": SHAPE | {"head_dim": 16},
    "gemma2": SHAPE
    | {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt2": {
        "hidden_size": 32,
        "num_attention_heads": 4,
        "resid_pdrop": 0.5,
        "attn_pdrop": 0.5,
        "embd_pdrop": 0.5,
    },
}


def tokenizer():
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def model(kind="llama", **changes):
    common = {"vocab_size": len(VOCABULARY), "num_hidden_layers": 2, "max_position_embeddings": 1024}
    common |= {"bos_token_id": 1, "eos_token_id": END, "pad_token_id": None, "initializer_range": 0.15}
    architecture = transformers.AutoConfig.for_model(kind, **common | KINDS.get(kind, SHAPE) | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(architecture, attn_implementation="eager").eval()


def config(**settings):
    return load_config({"device": "cpu", "dtype": "float32"}, settings)


def model_settings(**settings):
    return ModelSettings.of(config(**settings))


class Learner(LocalLearner):
    """A learner that keeps the config that it was made from, and that config's objective."""

    def __init__(self, model, config):
        super().__init__(model, LearnerSettings.of(config))
        self.config, self.objective = config, Objective(config.algorithm)

    def accumulate(self, samples):
        """Leave the gradient of these samples alone."""
        self.zero_grad()
        return self.forward_backward(samples, self.objective.loss)


def wrapped(built, trainable=True, **settings):
    return LanguageModel(built, tokenizer(), model_settings(**settings), trainable)


def learner_of(built, **settings):
    """GRPO unless the settings say otherwise."""
    settings = {"algorithm": "grpo"} | settings
    made = Learner(wrapped(built, **settings), config(**settings))
    made.tune()
    return made


def learner(kind="llama", changes=None, **settings):
    return learner_of(model(kind, **changes or {}), **settings)


def engine(built, on_tokens=lambda _: None, **settings):
    return load_sampler(wrapped(built, False, **settings), SamplerSettings.of(config(**settings)), on_tokens)


def save(folder, kind="llama", **changes):
    model(kind, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def reference_logprobs(plain_model, prompt_ids, token_ids, temperature=1.0):
    """One sequence, alone, through transformers' own forward pass."""
    logits = plain_model(torch.tensor([prompt_ids + token_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(token_ids)), token_ids]
