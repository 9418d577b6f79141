"""This module declares the keys under `data`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from offbeat.config.fields import Section, convert, setting
from offbeat.config.kinds import (
    PositiveFloat,
)
from offbeat.config.rewards import Reward, parse_rewards
from offbeat.config.sources import Source, is_split, parse_eval_sets, parse_source
from offbeat.errors import InputError


@dataclass(frozen=True)
class MixedSource(Section):
    KEY = "data.mix.NAME."
    source: Source | None = setting(None, "The rows come from here.", parse=parse_source)
    weight: PositiveFloat = setting(1.0, "Its share of the prompts is in proportion to this.")
    reward: tuple[Reward, ...] | None = setting(None, "Null means the run's.", parse=parse_rewards)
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
    rollouts: str | None = setting(
        None, "The run trains offline on this rollout file or [log](teachers.md#logs), not on `train`."
    )
    min_reward: float | None = setting(None, "With `sft`, rows whose `reward` is lower or null are left out.")
    holdout: Annotated[float, Meta(ge=0, lt=1)] = setting(
        0.0, "About this share of `train` is set aside as the eval set `holdout`, by each row's content."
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
    version: Literal[1, 2] = setting(
        2, "A run that was stored without this key has 1, and [keeps the split that it had](data.md#holdout)."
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
