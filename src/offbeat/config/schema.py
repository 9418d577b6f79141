"""This module declares every key of the config. The table in docs/config.md is generated from it."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import InitVar, dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from offbeat.config.fields import Section, convert, setting, shown, suggest
from offbeat.config.plugins import split_plugin
from offbeat.config.presets import PRESETS
from offbeat.errors import InputError

# A file, folder, hub id or built-in task; {path, name, split} on the hub; or rows in memory.
Source = str | dict[str, str] | list[dict[str, Any]]

# How config.yaml records a function that was passed in from Python, and so cannot be loaded again.
FROM_PYTHON = "python:"

EPISODE_KEYS = ("tools", "environment", "gym", "agent")  # each names the user's code
BUILT_IN_REWARDS = ("math", "exact", "tool_call")
_ADVANTAGES = ("mean", "standardised", "leave-one-out", "batch-standardised", "red-weight", "red-drop")

NameOrFunction = str | Callable[..., Any]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]


def _name_or_function(doc: str, *names: str) -> Any:
    """Declares a key that takes one of `names`, the first by default, or a user's function."""

    def parse(value: Any, key: str) -> Any:
        if callable(value) or value in names or split_plugin(value) or str(value).startswith(FROM_PYTHON):
            return value
        raise InputError(
            f"{key} cannot be {shown(value)}. {suggest(value, names)} Your own goes as my_file.py:function."
        )

    return setting(names[0], doc.format(", ".join(f"`{name}`" for name in names)), parse)


def is_built_in_task(name: str) -> bool:
    """Tells whether a source names a task of ours. Data of the user's that is called `lookup` comes first."""
    return name == "arithmetic" or (
        name == "lookup" and (not Path(name).exists() or Path(name, "run.json").exists())
    )


def _is_hub_set(value: Mapping[str, Any]) -> bool:
    return "path" in value and set(value) <= {"path", "name", "split"}


def _parse_source(value: Any, key: str) -> Source | None:
    if value is None or isinstance(value, str | os.PathLike):
        return (value and os.fspath(value)) or None
    if isinstance(value, Mapping):
        if _is_hub_set(value):
            return {name: str(part) for name, part in value.items() if part is not None}
    elif isinstance(value, Iterable):
        rows = list(value)
        if all(isinstance(row, Mapping) for row in rows):
            return rows
    raise InputError(
        f"{key} is {shown(value)}, but must be a file, a folder, a built-in task, "
        "{path, name, split} of a hub set, or a list of rows that are dicts."
    )


def _set_name(source: Source) -> str:
    """Names an eval set: `math500/test.jsonl` is "math500", `held_out.csv` is "held_out", and rows are "eval"."""
    if isinstance(source, list):
        return "eval"
    path = PurePath(source if isinstance(source, str) else source["path"])
    stem = path.name.split(".")[0]
    generic = stem in ("test", "eval", "dev", "val", "valid", "validation", "train", "data")
    return (path.parent.name.strip(".") if generic else "") or stem or "eval"


def _parse_eval_sets(value: Any, key: str) -> dict[str, Source]:
    if isinstance(value, Mapping) and "path" not in value:
        named = {str(name): _parse_source(item, f"{key}.{name}") for name, item in value.items()}
        if any("/" in name or "\\" in name for name in named):
            raise InputError(f"{key}: the name of a set cannot hold a slash. Write {{name: path}}.")
        return {name: source for name, source in named.items() if source is not None}
    several = isinstance(value, list | tuple) and all(
        _is_hub_set(item) for item in value if isinstance(item, Mapping)
    )
    sets: dict[str, Source] = {}
    for item in value if several else [value]:
        if (source := _parse_source(item, key)) is not None:
            name = _set_name(source)
            sets[f"{name}-{len(sets) + 1}" if name in sets else name] = source
    return sets


@dataclass(frozen=True)
class Data(Section):
    KEY = "data."
    train: Source | None = setting(
        None,
        "It is a file, folder, hub set `{path, name, split}`, `arithmetic`, `lookup`, or rows.",
        parse=_parse_source,
    )
    eval: dict[str, Source] = setting(
        dict, "It is a source, a list, or `{name: source}`.", parse=_parse_eval_sets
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


@dataclass(frozen=True)
class Reward(Section):
    KEY = "reward."
    fn: NameOrFunction = _name_or_function(
        "It is {}, `my_file.py:function`, or a function.", *BUILT_IN_REWARDS
    )
    weight: float = setting(1.0, "The reward is multiplied by this in the sum.")
    timeout: PositiveFloat = setting(300.0, "One call of your own function may take this many seconds.")


def _parse_rewards(value: Any, key: str) -> tuple[Reward, ...] | None:
    if value is None or (isinstance(value, tuple) and all(isinstance(item, Reward) for item in value)):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(Reward.parse(item if isinstance(item, Mapping | Reward) else {"fn": item}) for item in items)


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
    def regularised(self) -> bool:
        """This is true when a completion with zero advantage still has a gradient."""
        return any((self.drift_coef, self.likelihood_coef, self.kl_coef, self.entropy_coef))


@dataclass(frozen=True)
class Schedule(Section):
    KEY = "schedule."
    sync_interval: PositiveInt = setting(1, "The sampler takes new weights every this many steps.")
    sync_offset: NonNegativeInt = setting(0, "Batches are used this many steps later still.")
    offline: bool = setting(False, "The reference model samples every batch.")


@dataclass(frozen=True)
class Rollout(Section):
    KEY = "rollout."
    prompts: PositiveInt = setting(8, "Each step takes this many prompts.")
    group_size: PositiveInt = setting(8, "Each prompt gets this many completions.")
    max_tokens: PositiveInt = setting(
        512, "This caps all that follows the prompt, with the end token and any tools' results."
    )
    temperature: PositiveFloat = setting(1.0, "It applies to sampling and to the trained log-probs.")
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
        if "" in self.stop:
            raise InputError("rollout.stop holds an empty text, which would end every completion. Remove it.")


@dataclass(frozen=True)
class Optim(Section):
    KEY = "optim."
    name: Literal["adamw", "adamw-8bit"] = setting(
        "adamw", "`adamw-8bit` keeps the moments in a quarter of the room. It needs `offbeat[bitsandbytes]`."
    )
    lr: NonNegativeFloat | None = setting(None, "The learning rate defaults to 1e-6, or 1e-5 with `lora`.")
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
        "auto", "Layers are recomputed to save memory. `auto` does so past twice `micro_batch_tokens`."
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
    patience: PositiveInt | None = setting(
        None, "The run finishes after this many evaluations with no gain in `checkpoint.best`."
    )
    max_tokens: PositiveInt | None = setting(None, "It caps an answer. Null means `rollout.max_tokens`.")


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
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = setting(
        (), "It is `tensorboard`, `wandb` or both."
    )


@dataclass(frozen=True)
class Speed(Section):
    KEY = "speed."
    path: Literal["auto", "plain"] = setting("auto", "`plain` uses only the model's own forward pass.")
    cuda_graphs: bool = setting(False, "Decoding replays CUDA graphs. It has not been tested on a GPU.")
    varlen_attention: bool = setting(
        False, "Each pass runs one attention kernel, in bf16. It has not been tested on a GPU."
    )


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
            derived["optim.lr"] = 1e-5 if self.lora else 1e-6
        if values["mel"] is None and self.algorithm.name == "mel":
            derived["mel"] = Mel()
        if values["reward"] is None:
            derived["reward"] = () if self.gym or self.environment else (Reward(),)
        if self.data.rollouts:
            derived["schedule"] = Schedule(offline=True)
        object.__setattr__(self, "_derived", {key: (values[key], made) for key, made in derived.items()})
        values |= derived
        values["optim"] = dataclasses.replace(self.optim, lr=values.pop("optim.lr"))
        for name, value in values.items():
            object.__setattr__(self, name, value)
        if not self.reward and not self.has_own_program:
            raise InputError("reward is an empty list. Name at least one, such as math.")
        ways = [key for key in EPISODE_KEYS if getattr(self, key)]
        if len(ways) > 1 and ways != ["tools", "environment"]:
            raise InputError(f"{ways[0]} and {ways[-1]} cannot be combined. Keep one of them.")
        if self.eval.patience and not self.checkpoint.best:
            raise InputError("eval.patience needs a key to watch. Add checkpoint.best=eval/<set>/accuracy.")
        if self.data.rollouts and self.mel:
            raise InputError("mel needs a sampler, and data.rollouts trains without one. Remove one of them.")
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
        return self.has_own_program and self.data.train is None and not isinstance(self.environment, dict)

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
