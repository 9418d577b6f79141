"""This module declares the config and its smaller sections. The table in docs/config.md is generated from it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from offbeat.config.algorithm import Algorithm
from offbeat.config.api import Api
from offbeat.config.data import Data
from offbeat.config.fields import Section, convert, finite_number, setting, shown
from offbeat.config.kinds import (
    NameOrFunction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Share,
    parse_model,
)
from offbeat.config.limits import MAX_COMPLETIONS, MAX_MADE_PROBLEMS, refuse_over
from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.config.rewards import Reward, parse_rewards
from offbeat.config.teacher import Teacher
from offbeat.config.tools import parse_tools
from offbeat.errors import InputError
from offbeat.records import LARGEST_REWARD
from offbeat.samples import Truncation

EPISODE_KEYS = ("tools", "environment", "gym", "agent")  # each names the user's code
TRAINING_TOP_K = 512
LONGEST_AUTO_INTERVAL = 32


def _parse_code(value: Any, key: str) -> Any:
    if value is None or callable(value) or split_plugin(value) or str(value).startswith(FROM_PYTHON):
        return value
    raise InputError(
        f"{key} is {shown(value)}, but must be my_file.py:name, or in Python a function or class."
    )


def _parse_environment(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        named = {str(name): _parse_code(item, f"{key}.{name}") for name, item in value.items()}
        return {name: item for name, item in named.items() if item is not None} or None
    return _parse_code(value, key)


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
    max_staleness: NonNegativeInt = setting(
        0,
        "[Episodes go on while the weights change](methods.md#not-waiting-for-the-slowest), and are learned from "
        "within this many steps.",
    )
    reuse: PositiveInt = setting(
        1, "A step makes up to this many updates, by [using groups again](methods.md#using-groups-again)."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, usual in (("sync_interval", 1), ("sync_offset", 0), ("offline", False)):
            if self.max_staleness and getattr(self, key) != usual:
                raise InputError(
                    f"schedule.max_staleness gives the sampler new weights at every step, so it cannot go with "
                    f"schedule.{key}. Remove one of them, or add schedule.{key}={str(usual).lower()}."
                )

    @property
    def offset(self) -> int:
        """A batch is started this many steps before its own, or more under a `sync_interval`."""
        return self.max_staleness or self.sync_offset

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
    max_tokens: int = setting(  # `open_inputs` puts a number in the place of null, before anything samples
        None,
        "This caps all that follows the prompt, with the end token and any tools' results. "
        "Null [follows the episode, the template and the context](data.md#the-token-budget).",
        parse=lambda value, key: convert(value, PositiveInt | None, key),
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
    tool_threads: PositiveInt = setting(
        1, "This many calls of plain tools, environments and games run at a time. With 1, on the main thread."
    )
    agent_host: str = setting(
        "127.0.0.1", "An `agent`'s endpoint listens on this address. One in a container needs another."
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
        "Layers are recomputed to save memory. `auto` does so past twice `micro_batch_tokens`, on a GPU "
        "with little room, and with `lora.base_bits`.",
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


def _parse_best(value: Any, key: str) -> str | None:
    value = {"true": True, "false": False}.get(str(value).lower(), value)  # a command line gives it as text
    return "auto" if value is True else None if value is None or value is False else convert(value, str, key)


@dataclass(frozen=True)
class Checkpoint(Section):
    KEY = "checkpoint."
    every: NonNegativeInt = setting(
        20, "Checkpoints are this many steps apart; 0 means only at the end or when stopped."
    )
    keep: PositiveInt = setting(2, "This many of the newest checkpoints are kept.")
    best: str | None = setting(
        "auto",
        "`best/` keeps the weights at which this key was best, such as `eval/holdout/accuracy`. "
        "`auto` picks a score of the first eval set, and `false` keeps none.",
        parse=_parse_best,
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
    compile: bool = setting(True, "On a GPU, products are joined, and torch.compile fuses what lies between.")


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


def _parse_on_error(value: Any, key: str) -> Any:
    if value in ("lowest", "skip"):
        return value
    if isinstance(value, bool) or (number := finite_number(value)) is None or abs(number) > LARGEST_REWARD:
        raise InputError(f"{key} is {shown(value)}, but must be lowest, skip or a reward such as -1.")
    return number


@dataclass(frozen=True)
class Config(Section):
    """A config holds all that defines a run. Sections may be given as dicts: `Config(rollout={"prompts": 4})`."""

    model: str | None = setting(
        None, "The model is a hub id, or the folder of a model, an adapter or a run.", parse=parse_model
    )
    trust_remote_code: bool = setting(False, "This lets the Python code that comes with the model run.")
    api: Api | None = setting(
        None,
        "For `eval` and `sample`, [a hosted model](answers.md#a-hosted-model) takes the local one's place.",
    )
    data: Data = setting(Data, "These keys say where the problems come from.")
    reward: tuple[Reward, ...] = setting(
        None,
        "It is one reward, or a list to sum. Null means `math`, unless a `gym` or `environment` gives its own.",
        parse=parse_rewards,
    )
    tools: tuple[Any, ...] = setting(
        (),
        "The model may call these: functions, `python`, `{sql: FILE}`, `{mcp: …}` or `{schema, fn}`.",
        parse=parse_tools,
    )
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
    on_error: float | Literal["lowest", "skip"] = setting(
        "lowest",
        "A failed episode is worth this number. `lowest` is its group's lowest reward, and at most 0. "
        "`skip` gives it none.",
        parse=_parse_on_error,
    )
    algorithm: Algorithm = setting(dict, "It is a preset's name, or its name and the fields to change.")
    schedule: Schedule = setting(Schedule, "These keys say which weights sample which step.")
    rollout: Rollout = setting(Rollout, "These keys control sampling.")
    optim: Optim = setting(Optim, "These keys control the optimiser.")
    lora: Lora | None = setting(None, "When it is set, adapters are trained instead of every weight.")
    mel: Mel | None = setting(None, "When it is set, Meta-Experience Learning is added to the method.")
    teacher: Teacher | None = setting(
        None, "When it is set, [a teacher](teachers.md) scores each sampled token. A model's name will do."
    )
    eval: Eval = setting(Eval, "These keys control evaluation.")
    checkpoint: Checkpoint = setting(Checkpoint, "These keys control checkpoints.")
    log: Log = setting(Log, "These keys control the metrics.")
    speed: Speed = setting(Speed, "These keys choose the kernels.")
    device: Literal["auto", "cpu", "cuda", "mps"] = setting("auto", "`mps` takes the plain path.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Arithmetic uses it; trained weights stay float32. `auto` is bf16 where the hardware has it."
    )
    cluster: Cluster | None = setting(None, "When it is set, Ray workers train instead of one process.")
    steps: PositiveInt = setting(100, "The run takes this many steps, each with one batch.")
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
        if values["schedule"].max_staleness and (self.algorithm.is_supervised or self.data.rollouts):
            raise InputError(
                "schedule.max_staleness overlaps sampling with learning, and neither sft nor data.rollouts "
                "samples. Set it to 0."
            )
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
        if not self.reward and not self.has_own_program and self.algorithm.advantage != "none":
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
        if self.algorithm.advantage == "none" and (
            self.data.order == "signal" or self.algorithm.refill_tries
        ):
            raise InputError(
                "data.order=signal and algorithm.refill_tries pass over groups with equal rewards, which teach "
                f"{self.algorithm.name} as much as any. Remove them."
            )
        if self.eval.patience and not self.checkpoint.best:
            raise InputError("eval.patience needs a key to watch. Add checkpoint.best=auto.")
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
        for key, temperature in (("rollout", self.rollout.temperature), ("eval", self.eval.temperature or 1)):
            if self.rollout.engine == "vllm" and not 0.01 <= temperature <= 2:
                raise InputError(
                    f"{key}.temperature is {temperature:g}, but vLLM samples only from 0.01 to 2. "
                    "Change it, or use rollout.engine=offbeat."
                )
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
