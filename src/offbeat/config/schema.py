"""This module declares every key of the config. The table in docs/config.md is generated from it."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from offbeat.config.fields import Section, convert, finite_number, setting, shown, suggest
from offbeat.config.limits import MAX_COMPLETIONS, MAX_MADE_PROBLEMS, refuse_over
from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.config.presets import PRESETS
from offbeat.config.sources import Source, is_split, parse_eval_sets, parse_source
from offbeat.errors import InputError
from offbeat.records import Truncation

EPISODE_KEYS = ("tools", "environment", "gym", "agent")  # each names the user's code
BUILT_IN_REWARDS = ("math", "exact", "tool_call")
_ADVANTAGES = ("mean", "standardised", "leave-one-out", "batch-standardised", "red-weight", "red-drop")

NameOrFunction = str | Callable[..., Any]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]

TRAINING_TOP_K = 512
LONGEST_AUTO_INTERVAL = 32


def _name_or_function(doc: str, *names: str) -> Any:
    """Declares a key that takes one of `names`, the first by default, or a user's function."""

    def parse(value: Any, key: str) -> Any:
        if callable(value) or value in names or split_plugin(value) or str(value).startswith(FROM_PYTHON):
            return value
        raise InputError(
            f"{key} cannot be {shown(value)}. {suggest(value, names)} Your own goes as my_file.py:function."
        )

    return setting(names[0], doc.format(", ".join(f"`{name}`" for name in names)), parse)


@dataclass(frozen=True)
class Judge(Section):
    KEY = "reward.judge."
    base_url: str = setting(
        "", "It is the address of an OpenAI-style API, such as `http://127.0.0.1:8000/v1`."
    )
    model: str = setting("", "The endpoint knows the judge by this name.")
    prompt: str = setting(
        "", "It says what to judge, and may use `{prompt}`, `{completion}`, `{answer}` and columns."
    )
    key_env: str = setting("OPENAI_API_KEY", "This environment variable holds the key, if one is needed.")
    max_tokens: PositiveInt = setting(1024, "This caps the judge's reply.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if missing := [key for key in ("base_url", "model", "prompt") if not getattr(self, key)]:
            raise InputError(f"reward.judge needs base_url, model and prompt. Add {missing[0]}.")
        if not re.fullmatch(r"https?://[^@/?#\s]+(/[^?#\s]*)?", self.base_url):
            raise InputError(
                "reward.judge.base_url must look like http://host:port/v1. A key goes in the environment "
                f"variable {self.key_env}, since the config is stored with the run."
            )


@dataclass(frozen=True)
class Reward(Section):
    KEY = "reward."
    fn: NameOrFunction = _name_or_function(
        "It is {}, `my_file.py:function`, or a function.", *BUILT_IN_REWARDS, "overlong", "model", "judge"
    )
    weight: float = setting(1.0, "The reward is multiplied by this in the sum.")
    timeout: PositiveFloat = setting(
        300.0, "One call of your own function, or a verdict, may take this many seconds."
    )
    concurrency: PositiveInt | None = setting(
        None,
        "This many calls for single completions run at a time. Null means 16 if async or a judge, and else 1.",
    )
    model: str | None = setting(None, "This reward model, which has one label, takes the place of `fn`.")
    judge: Judge | None = setting(None, "This judge takes the place of `fn`.")
    buffer: PositiveInt | None = setting(
        None,
        "`overlong` falls from 0 to −1 over this many last tokens. Null means a fifth of `rollout.max_tokens`.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {key for key in ("model", "judge") if getattr(self, key)}
        if len(given | {self.fn if isinstance(self.fn, str) else ""} - {"math"}) > 1:
            raise InputError("A reward has one of fn, model and judge. To add several, write a list.")
        if self.fn in ("model", "judge") and not given:
            raise InputError(f"reward: {self.fn} needs its settings. Write {{{self.fn}: ...}}.")
        if given:
            object.__setattr__(self, "fn", given.pop())


def _parse_rewards(value: Any, key: str) -> tuple[Reward, ...] | None:
    if value is None or (isinstance(value, tuple) and all(isinstance(item, Reward) for item in value)):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(Reward.parse(item if isinstance(item, Mapping | Reward) else {"fn": item}) for item in items)


@dataclass(frozen=True)
class MixedSource(Section):
    KEY = "data.mix.NAME."
    source: Source | None = setting(None, "The rows come from here.", parse=parse_source)
    weight: PositiveFloat = setting(1.0, "Its share of the prompts is in proportion to this.")
    reward: tuple[Reward, ...] | None = setting(None, "Null means the run's.", parse=_parse_rewards)
    template: str | None = setting(None, "Null means that of `data`.")
    prompt_key: str | None = setting(None, "Null means that of `data`.")
    answer_key: str | None = setting(None, "Null means that of `data`.")


def _parse_mix(value: Any, key: str) -> dict[str, MixedSource]:
    mix = {}
    for name, given in convert(value or {}, dict, key).items():
        if "/" in name or "\\" in name:
            raise InputError(f"{key}: the name of a source cannot hold a slash.")
        whole = isinstance(given, MixedSource) or (isinstance(given, Mapping) and "path" not in given)
        try:
            if given is not None:
                mix[name] = MixedSource.parse(given if whole else {"source": given})
        except InputError as error:
            raise InputError(str(error).replace(MixedSource.KEY, f"{key}.{name}.")) from None
    return mix


@dataclass(frozen=True)
class Data(Section):
    KEY = "data."
    train: Source | None = setting(
        None,
        "It is a file, folder, hub set `{path, name, split}`, `arithmetic`, `lookup`, `reverse`, `shapes`, "
        "rows, or a generator.",
        parse=parse_source,
    )
    eval: dict[str, Source] = setting(
        dict, "It is a source, a list, or `{name: source}`.", parse=parse_eval_sets
    )
    mix: Mapping[str, "MixedSource"] = setting(
        dict,
        "Instead of `train`, it is `{name: {source, weight, reward, template, prompt_key, answer_key}}`.",
        parse=_parse_mix,
    )
    rollouts: str | None = setting(None, "The run trains offline on this rollout file, not on `train`.")
    holdout: Annotated[float, Meta(ge=0, lt=1)] = setting(
        0.0, "This share of `train` is set aside as the eval set `holdout`."
    )
    template: str | None = setting(None, "It builds the prompt from columns: `Pick one. {subject} {body}`.")
    prompt_key: str | None = setting(None, "This column holds the prompt. It is detected when null.")
    answer_key: str | None = setting(None, "This column (`a.b` if nested) holds the gold. Null detects it.")
    system_prompt: str | None = setting(None, "Rows that have no system message get this one.")
    chat_template_kwargs: dict[str, Any] = setting(
        dict, "The chat template gets these, such as `enable_thinking`."
    )
    processor_kwargs: dict[str, Any] | None = setting(
        None, "A vision model's processor gets these, such as `do_image_splitting`."
    )
    rendered: bool = setting(False, "Text prompts get no chat template, and rows keep their control tokens.")
    order: Literal["shuffled", "signal"] = setting(
        "shuffled", "`signal` skips, more and more often, a prompt whose groups keep having equal rewards."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mix and self.train is not None:
            raise InputError("data.mix takes the place of data.train. Remove one, as with data.train=null.")

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, Mapping):  # in a DatasetDict, every split but `train` is an eval set
            sets = {
                name: rows for name, rows in value.items() if is_split(rows) and name not in ("train", "eval")
            }
            value = {key: item for key, item in value.items() if key not in sets} | (
                {"eval": sets} if sets else {}
            )
        return super().parse(value)

    @property
    def sources(self) -> dict[str | None, Source]:
        """These are the sources to train on, by their name in `mix`, or under None."""
        named = {None: self.train} | {name: one.source for name, one in self.mix.items()}
        return {name: source for name, source in named.items() if source is not None}

    def for_source(self, name: str | None) -> "Data":
        """Returns these settings with those of a source in `mix` on top."""
        own = vars(self.mix[name]) if name and name in self.mix else {}
        keys = {key: own[key] for key in ("template", "prompt_key", "answer_key") if own.get(key) is not None}
        return dataclasses.replace(self, **keys) if keys else self


def _parse_code(value: Any, key: str) -> Any:
    if value is None or callable(value) or split_plugin(value) or str(value).startswith(FROM_PYTHON):
        return value
    raise InputError(
        f"{key} is {shown(value)}, but must be my_file.py:name, or in Python a function or class."
    )


def _parse_tools(value: Any, key: str) -> tuple[NameOrFunction, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_parse_code(item, key) for item in items if item is not None)


def _parse_environment(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        named = {str(name): _parse_code(item, f"{key}.{name}") for name, item in value.items()}
        return {name: item for name, item in named.items() if item is not None} or None
    return _parse_code(value, key)


@dataclass(frozen=True)
class Algorithm(Section):
    KEY = "algorithm."
    name: str = setting("rec-oneside-nois", "This preset fills in the fields below.")
    advantage: NameOrFunction = _name_or_function("The advantage is {} or your own.", *_ADVANTAGES)
    weight: NameOrFunction = _name_or_function(
        "The weight is {} or your own.", "one", "ratio", "capped-ratio"
    )
    mask: NameOrFunction = _name_or_function(
        "The mask is {} or your own.", "none", "one-side", "two-side", "ring"
    )
    ratio: Literal["token", "sequence"] = setting(
        "token", "`sequence` uses a completion's geometric mean ratio."
    )
    normaliser: Literal["tokens", "completions", "max-tokens"] = setting(
        "tokens", "The loss is divided by this count."
    )
    eps_low: NonNegativeFloat = setting(0.2, "The mask's lower bound is 1 − `eps_low`.")
    eps_high: NonNegativeFloat = setting(
        0.2, "The mask's upper bound, and the weight's cap, is 1 + `eps_high`."
    )
    outer_low: NonNegativeFloat = setting(0.6, "The ring lets A > 0 back in below 1 − `outer_low`.")
    outer_high: NonNegativeFloat = setting(2.0, "The ring lets A < 0 back in above 1 + `outer_high`.")
    tau: PositiveFloat = setting(1.0, "This is RED-Weight's temperature.")
    std: Literal["population", "sample"] = setting("population", "Advantages use this standard deviation.")
    std_eps: NonNegativeFloat = setting(1e-6, "This is added to the standard deviation.")
    drift_coef: NonNegativeFloat = setting(0.0, "This weights (logp − old)², OPMD's regulariser.")
    likelihood_coef: float = setting(0.0, "This weights −logp, AsymRE's regulariser.")
    kl_coef: NonNegativeFloat = setting(0.0, "This weights the k3 estimate of KL from the reference model.")
    entropy_coef: float = setting(0.0, "This weights the entropy bonus (maximum-entropy RL).")
    score_centering: Annotated[int, Meta(ge=0, le=4096)] = setting(
        0, "The sampler's expected score, over this many likeliest tokens, is taken out. 0 turns it off."
    )
    refill_tries: NonNegativeInt = setting(0, "Equal-reward groups get fresh prompts up to this often.")
    skip_truncated: bool = setting(False, "The loss and N leave out completions that hit `max_tokens`.")
    options: dict[str, Any] = setting(dict, "Your own advantage, mask or weight gets these keywords.")
    _preset: InitVar[str | None] = None  # tells a copy by `dataclasses.replace` which preset the original had

    def __post_init__(self, _preset: str | None) -> None:
        super().__post_init__()
        if _preset not in (None, self.name):
            old, new = self.parse(_preset), self.parse(self.name)
            for field in dataclasses.fields(self):
                if getattr(self, field.name) == getattr(old, field.name):
                    object.__setattr__(self, field.name, getattr(new, field.name))
        object.__setattr__(self, "_preset", self.name)

    @classmethod
    def parse(cls, value: Any) -> Self:
        given = {"name": value} if isinstance(value, str) else value
        if isinstance(given, Mapping):
            name = given.get("name", cls.name)
            if not isinstance(name, str) or name not in PRESETS:
                raise InputError(f"algorithm.name cannot be {shown(name)}. {suggest(name, PRESETS)}")
            given = PRESETS[name] | dict(given)
        return super().parse(given)

    @property
    def is_supervised(self) -> bool:
        return self.name == "sft"

    @property
    def regularised(self) -> bool:
        """This is true when a completion with zero advantage still has a gradient."""
        return any((self.drift_coef, self.likelihood_coef, self.kl_coef, self.entropy_coef))


def _parse_interval(value: Any, key: str) -> Any:
    if isinstance(value, str) and finite_number(value) is None:
        if value == "auto":
            return value
        raise InputError(f"{key} is {shown(value)}, but must be a whole number or auto.")
    return convert(value, PositiveInt, key)


@dataclass(frozen=True)
class Schedule(Section):
    KEY = "schedule."
    sync_interval: int | Literal["auto"] = setting(
        1,
        "The sampler takes new weights every this many steps. `auto` follows how far the weights drift.",
        parse=_parse_interval,
    )
    sync_offset: NonNegativeInt = setting(0, "Batches are used this many steps later still.")
    offline: bool = setting(False, "The reference model samples every batch.")

    @property
    def is_auto(self) -> bool:
        return self.sync_interval == "auto" and not self.offline


def _truncation(section: Any) -> Truncation | None:
    rule = Truncation(section.top_k, None if section.top_p == 1 else section.top_p, section.min_p or None)
    return None if rule == Truncation() else rule


@dataclass(frozen=True)
class Rollout(Section):
    KEY = "rollout."
    prompts: PositiveInt = setting(8, "Each step takes this many prompts.")
    group_size: PositiveInt = setting(8, "Each prompt gets this many completions.")
    max_tokens: PositiveInt = setting(
        512, "This caps all that follows the prompt, with the end token and any tools' results."
    )
    temperature: PositiveFloat = setting(1.0, "It applies to sampling and to the trained log-probs.")
    top_k: Annotated[int, Meta(ge=1, le=4096)] | None = setting(
        None, "Only this many of the likeliest tokens can be drawn."
    )
    top_p: Share | None = setting(
        None, "Only the likeliest tokens that make up this share of `top_k`, or of 512, can be drawn."
    )
    min_p: Share | None = setting(
        None, "Only tokens with this share of the likeliest one's probability can be drawn."
    )
    stop: tuple[str, ...] = setting((), "Any of these texts ends a completion.")
    engine: Literal["offbeat", "vllm"] = setting("offbeat", "This engine samples. `vllm` needs its extra.")
    cache_gib: PositiveFloat | None = setting(None, "This sizes the sampler's cache. Null is automatic.")
    turn_tokens: PositiveInt | None = setting(None, "This caps one of the model's turns in an episode.")
    max_turns: PositiveInt = setting(
        8, "An episode ends after this many turns. The last one's calls still run."
    )
    tool_timeout: PositiveFloat = setting(
        60.0, "One call of a tool or environment may take this many seconds."
    )
    tool_tokens: PositiveInt = setting(1024, "A longer result or observation loses its middle.")
    concurrency: PositiveInt = setting(256, "At most this many episodes of several turns run at a time.")

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_over(MAX_COMPLETIONS, self.prompts * self.group_size, "rollout.prompts × rollout.group_size")
        if "" in self.stop:
            raise InputError("rollout.stop holds an empty text, which would end every completion. Remove it.")

    @property
    def truncation(self) -> Truncation | None:
        """In training there is always a `top_k`, which bounds the record of each token's candidates."""
        rule = _truncation(self)
        return rule and dataclasses.replace(rule, top_k=rule.top_k or TRAINING_TOP_K)


@dataclass(frozen=True)
class Optim(Section):
    KEY = "optim."
    name: Literal["adamw", "adamw-8bit"] = setting(
        "adamw", "`adamw-8bit` keeps the moments in a quarter of the room. It needs `offbeat[bitsandbytes]`."
    )
    lr: NonNegativeFloat | None = setting(
        None, "The learning rate defaults to 1e-6, times ten for each of `lora` and `sft`."
    )
    warmup_steps: NonNegativeInt = setting(0, "The rate rises linearly over this many steps.")
    decay: Literal["constant", "linear", "cosine"] = setting(
        "constant", "The rate falls this way until `steps`."
    )
    weight_decay: NonNegativeFloat = setting(0.01, "This is AdamW's weight decay.")
    grad_clip: NonNegativeFloat = setting(1.0, "The gradient norm is clipped to this; 0 turns clipping off.")
    micro_batch_tokens: PositiveInt | None = setting(
        None, "A pass takes this many tokens, which changes memory, not the gradient. Null is automatic."
    )
    gradient_checkpointing: Literal["auto", True, False] = setting(
        "auto",
        "Layers are recomputed to save memory. `auto` does so past twice `micro_batch_tokens`, and becomes "
        "true with `lora.base_bits`.",
    )


@dataclass(frozen=True)
class Lora(Section):
    KEY = "lora."
    rank: PositiveInt = setting(16, "The adapters have this rank.")
    alpha: PositiveFloat = setting(32.0, "The update is scaled by `alpha` / `rank`.")
    targets: tuple[str, ...] = setting(("all-linear",), "The layers with these names get adapters.")
    base_bits: Literal[4, 8] | None = setting(
        None, "The frozen base is quantised to 4 or 8 bits (QLoRA). It needs `offbeat[bitsandbytes]`."
    )


@dataclass(frozen=True)
class Mel(Section):
    KEY = "mel."
    pairs: PositiveInt = setting(1, "This many (right, wrong) pairs are analysed per mixed group.")
    weight: NonNegativeFloat = setting(1.0, "This weights the lessons' negative log-likelihood.")
    max_tokens: PositiveInt = setting(1024, "This caps a lesson's length.")
    prompts: str | None = setting(None, "This YAML file holds your own `analysis` and `replay` prompts.")
    drop_leaks: bool = setting(False, "Lessons that state the gold answer are rejected.")
    analyst: str | None = setting(None, "This frozen model writes the lessons; when null, the policy does.")
    control: bool = setting(False, "A second replay uses another problem's lesson, as a baseline.")


@dataclass(frozen=True)
class Eval(Section):
    KEY = "eval."
    every: NonNegativeInt = setting(
        20, "Evaluations are this many steps apart; 0 means only before and after."
    )
    limit: PositiveInt | None = setting(None, "Only the first this many problems of each set are used.")
    samples: PositiveInt = setting(1, "Above 1, this many samples are also drawn for avg@k and pass@k.")
    temperature: PositiveFloat | None = setting(None, "Those samples use it, or `rollout.temperature`.")
    top_k: Annotated[int, Meta(ge=1, le=4096)] | None = setting(
        None, "Those samples use it, and not `rollout.top_k`."
    )
    top_p: Share | None = setting(None, "Those samples use it, and not `rollout.top_p`.")
    min_p: Share | None = setting(None, "Those samples use it, and not `rollout.min_p`.")
    patience: PositiveInt | None = setting(
        None, "The run finishes after this many evaluations with no gain in `checkpoint.best`."
    )
    max_tokens: PositiveInt | None = setting(None, "It caps an answer. Null means `rollout.max_tokens`.")

    @property
    def truncation(self) -> Truncation | None:
        return _truncation(self)


@dataclass(frozen=True)
class Checkpoint(Section):
    KEY = "checkpoint."
    every: NonNegativeInt = setting(
        20, "Checkpoints are this many steps apart; 0 means only at the end or when stopped."
    )
    keep: PositiveInt = setting(2, "This many of the newest checkpoints are kept.")
    best: str | None = setting(
        None, "`best/` keeps the weights at which this key was highest, such as `eval/holdout/accuracy`."
    )


@dataclass(frozen=True)
class Log(Section):
    KEY = "log."
    kl_share: Annotated[float, Meta(ge=0, le=1)] = setting(
        1 / 16, "`kl` and `entropy` are measured on this share of completions; 0 turns them off."
    )
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow", "trackio"], ...] = setting(
        (), "It lists any of `tensorboard`, `wandb`, `mlflow` and `trackio`."
    )


@dataclass(frozen=True)
class Speed(Section):
    KEY = "speed."
    path: Literal["auto", "plain"] = setting("auto", "`plain` uses only the model's own forward pass.")
    cuda_graphs: bool = setting(True, "On a GPU, decoding steps replay as CUDA graphs.")
    varlen_attention: bool = setting(True, "On a GPU, attention and drawing run in our Triton kernels.")


@dataclass(frozen=True)
class Cluster(Section):
    KEY = "cluster."
    address: str = setting("local", "`local` starts a private Ray here. `auto` or `host:port` joins yours.")
    samplers: PositiveInt = setting(
        1, "This many workers sample, each with a whole model and, if there are any, a GPU."
    )
    learners: PositiveInt = setting(1, "This many workers train. Two or more shard the model with FSDP2.")
    cpus: PositiveInt | None = setting(
        None, "Each worker gets this many cores. Null means an equal share under `local`, and otherwise 1."
    )
    tensor_parallel: PositiveInt = setting(
        1, "Each sampler spans this many GPUs. It needs `rollout.engine=vllm`."
    )
    colocate: bool = setting(False, "Samplers run on the learners' GPUs or cores, and take turns with them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        span = self.tensor_parallel
        if self.colocate and (self.samplers * span > self.learners or self.learners % span):
            raise InputError(
                f"cluster.colocate puts each sampler on {span} of the learners' GPUs, so cluster.learners must be "
                f"a multiple of {span}, and at least {self.samplers * span}. It is {self.learners}."
            )

    @property
    def slots(self) -> int:
        """This many times over, the workers need the cores and any GPU of one learner."""
        return self.learners + (0 if self.colocate else self.samplers * self.tensor_parallel)


def _parse_model(value: Any, key: str) -> str | None:
    """Lets a run's folder stand for its final model."""
    name = None if value is None else convert(value, str, key)
    if name and os.path.isfile(Path(os.path.expanduser(name), "run.json")):  # noqa: PTH111, PTH113
        return str(Path(name, "model"))
    return name


@dataclass(frozen=True)
class Config(Section):
    """A config holds all that defines a run. Sections may be given as dicts: `Config(rollout={"prompts": 4})`."""

    model: str | None = setting(
        None, "The model is a hub id, or the folder of a model, an adapter or a run.", parse=_parse_model
    )
    trust_remote_code: bool = setting(False, "This lets the Python code that comes with the model run.")
    data: Data = setting(Data, "These keys say where the problems come from.")
    reward: tuple[Reward, ...] = setting(
        None,
        "It is one reward, or a list to sum. Null means `math`, unless a `gym` or `environment` gives its own.",
        parse=_parse_rewards,
    )
    tools: tuple[NameOrFunction, ...] = setting((), "The model may call these functions.", parse=_parse_tools)
    environment: NameOrFunction | dict[str, NameOrFunction] | None = setting(
        None, "It is a class whose methods are tools, or `{name: class}`.", parse=_parse_environment
    )
    gym: NameOrFunction | None = setting(
        None, "It makes a text game with `reset` and `step`.", parse=_parse_code
    )
    agent: NameOrFunction | None = setting(
        None, "It is `run(row, base_url, api_key)`, a program that uses an OpenAI client.", parse=_parse_code
    )
    correct_at: float = setting(1.0, "An answer is right when the first reward is at least this.")
    algorithm: Algorithm = setting(dict, "It is a preset's name, or its name and the fields to change.")
    schedule: Schedule = setting(Schedule, "These keys say which weights sample which step.")
    rollout: Rollout = setting(Rollout, "These keys control sampling.")
    optim: Optim = setting(Optim, "These keys control the optimiser.")
    lora: Lora | None = setting(None, "When it is set, adapters are trained instead of every weight.")
    mel: Mel | None = setting(None, "When it is set, Meta-Experience Learning is added to the method.")
    eval: Eval = setting(Eval, "These keys control evaluation.")
    checkpoint: Checkpoint = setting(Checkpoint, "These keys control checkpoints.")
    log: Log = setting(Log, "These keys control the metrics.")
    speed: Speed = setting(Speed, "These keys choose the kernels.")
    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "`mps` takes the plain path.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Arithmetic uses it; trained weights stay float32. `auto` is bf16 where the hardware has it."
    )
    cluster: Cluster | None = setting(None, "When it is set, Ray workers train instead of one process.")
    steps: PositiveInt = setting(100, "The run takes this many optimiser steps.")
    epochs: PositiveFloat | None = setting(
        None, "When it is set, `steps` becomes this many passes over the data."
    )
    seed: NonNegativeInt = setting(0, "Every random draw is derived from this seed.")
    output: str | None = setting(None, "The run is written to this folder, or to a new one under `runs/`.")
    # For each key whose value follows other keys: what the user gave, and what took its place.
    # As an InitVar, it also reaches a copy that `dataclasses.replace` makes.
    _derived: InitVar[dict[str, tuple[Any, Any]] | None] = None

    def __post_init__(self, _derived: dict[str, tuple[Any, Any]] | None) -> None:
        super().__post_init__()
        values: dict[str, Any] = {"optim.lr": self.optim.lr, "mel": self.mel, "schedule": self.schedule}
        values["reward"] = self.reward
        # By identity, since an equal value that the user passed is the user's.
        values |= {key: given for key, (given, made) in (_derived or {}).items() if values[key] is made}
        derived: dict[str, Any] = {}
        if values["optim.lr"] is None:
            derived["optim.lr"] = (1e-6, 1e-5, 1e-4)[bool(self.lora) + self.algorithm.is_supervised]
        if values["mel"] is None and self.algorithm.name == "mel":
            derived["mel"] = Mel()
        if values["reward"] is None:
            derived["reward"] = () if self.gym or self.environment else (Reward(),)
        if self.data.rollouts:
            derived["schedule"] = Schedule(offline=True)
        object.__setattr__(self, "_derived", {key: (values[key], made) for key, made in derived.items()})
        values |= derived
        values["optim"] = dataclasses.replace(self.optim, lr=values.pop("optim.lr"))
        if self.lora and self.lora.base_bits and self.optim.gradient_checkpointing == "auto":
            # Even the smallest pass's activations would outweigh the quantised base.
            values["optim"] = dataclasses.replace(values["optim"], gradient_checkpointing=True)
        for name, value in values.items():
            object.__setattr__(self, name, value)
        if not self.reward and not self.has_own_program:
            raise InputError("reward is an empty list. Name at least one, such as math.")
        ways = [key for key in EPISODE_KEYS if getattr(self, key)]
        if len(ways) > 1 and ways != ["tools", "environment"]:
            raise InputError(f"{ways[0]} and {ways[-1]} cannot be combined. Keep one of them.")
        if self.algorithm.is_supervised and (self.mel or self.data.rollouts):
            raise InputError("sft learns from data.train alone. Remove mel and data.rollouts.")
        if self.data.order == "signal" and (self.algorithm.is_supervised or self.data.rollouts):
            raise InputError(
                "data.order=signal saves sampling, and neither sft nor data.rollouts samples. Set it to shuffled."
            )
        if self.eval.patience and not self.checkpoint.best:
            raise InputError("eval.patience needs a key to watch. Add checkpoint.best=eval/<set>/accuracy.")
        if self.data.rollouts and self.mel:
            raise InputError("mel needs a sampler, and data.rollouts trains without one. Remove one of them.")
        if self.data.rendered and (self.has_turns or self.mel or self.algorithm.is_supervised):
            raise InputError(
                "data.rendered cannot go with several turns, mel or sft, which add messages to a prompt. "
                "Remove it, and give the prompts as text or messages."
            )
        if self.makes_own_problems:
            refuse_over(MAX_MADE_PROBLEMS, self.eval.limit or 0, "eval.limit")
        self._refuse_quantised_conflicts()
        if self.cluster and self.device == "mps":
            raise InputError("A cluster's workers cannot use device=mps. Use cpu or cuda, or remove cluster.")
        if self.cluster and self.cluster.tensor_parallel > 1 and self.rollout.engine != "vllm":
            raise InputError("cluster.tensor_parallel needs rollout.engine=vllm. Set that, or lower it to 1.")

    @property
    def has_own_program(self) -> bool:
        """This is true when the user's code starts each episode, and so may supply its prompt and its reward."""
        return bool(self.environment or self.gym or self.agent)

    @property
    def makes_own_problems(self) -> bool:
        return self.has_own_program and not self.data.sources and not isinstance(self.environment, dict)

    def rewards_of(self, source: str | None) -> tuple[Reward, ...]:
        return (source and source in self.data.mix and self.data.mix[source].reward) or self.reward

    @property
    def has_turns(self) -> bool:
        return bool(self.tools) or self.has_own_program

    def _refuse_quantised_conflicts(self) -> None:
        quantised, small_moments = bool(self.lora and self.lora.base_bits), self.optim.name == "adamw-8bit"
        if quantised and self.rollout.engine == "vllm":
            raise InputError(
                "lora.base_bits cannot go with rollout.engine=vllm, which would sample from an unquantised "
                "copy of the model. Remove one of them."
            )
        if (quantised or small_moments) and self.cluster and self.cluster.learners > 1:
            raise InputError(
                f"{'lora.base_bits' if quantised else 'optim.name=adamw-8bit'} cannot go with several learners, "
                "since FSDP2 cannot shard its quantised blocks. Remove it, or set cluster.learners=1."
            )
        if small_moments and self.device == "mps":
            raise InputError("optim.name=adamw-8bit does not run on mps. Use adamw, or device=cpu.")

    @property
    def needs_reference_model(self) -> bool:
        return bool(self.log.kl_share or self.algorithm.kl_coef or self.schedule.offline)
