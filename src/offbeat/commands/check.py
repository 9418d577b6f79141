"""`offbeat check` finds what a run would read and show the model, without loading any weights."""

import functools
import itertools
import logging
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from offbeat import data as datasets
from offbeat import rewards
from offbeat.chat.template import ChatTemplate
from offbeat.config import Config, ModelSettings
from offbeat.config.fields import shown
from offbeat.config.unused import check_unused
from offbeat.console.text import printable
from offbeat.data.prompts import control_token_warning, encode_if_needed, token_counts
from offbeat.envs import load_envs
from offbeat.errors import InputError
from offbeat.inputs.reading import (
    Inputs,
    allow_pictures,
    apart_from_eval,
    describe_left_out,
    needs_gold,
    open_scorer,
    read_data,
    with_gold,
)
from offbeat.records import Problem
from offbeat.trainer import launch
from offbeat.trainer.setup import check_settings, set_up

Identity = Callable[[Problem], object]

TRAIN, ROLLOUTS = "data.train", "data.rollouts"
_MEASURED_IN_FULL = 20_000  # problems in a set
_SHOWN_CHARS = 4000  # of the example prompt, in `describe`


def check(config: Config) -> dict[str, Any]:
    """Return a report of plain data. What would stop a run raises; what would spoil one is in `warnings`."""
    data, unused = config.data, check_unused(config)
    config, dataset, wants_gold, opening = _rehearse(config)
    recorded = datasets.read_rollouts(data.rollouts) if data.rollouts else []
    groups, left_out = apart_from_eval(config, dataset, recorded)
    train_name, train = (ROLLOUTS, [group.problem for group in groups]) if groups else (TRAIN, dataset.train)
    evals = {f"eval set {name}": problems for name, problems in dataset.eval.items()}
    sets = ({train_name: train} if train else {}) | evals

    graded = {name: problems for name, problems in sets.items() if name != ROLLOUTS and problems[0].columns}
    identity = functools.partial(_identity, for_program=config.has_own_program)
    warnings = [
        *unused,
        *(warning for name, problems in graded.items() for warning in _repeats(name, problems, identity)),
        *(
            w
            for name, rows in graded.items()
            for w in _bad_golds(name, list(filter(wants_gold, rows)), config)
        ),
        *([describe_left_out(left_out)] if left_out else []),
        *(
            f"eval set {name} is the training data itself, so its scores will be marked as on training data."
            for name in dataset.on_training_data
        ),
        *_rollout_warnings(groups),
    ]
    if not evals:
        fix = "data.eval=FILE" if groups else "data.holdout=0.1, or data.eval=FILE"
        fix = "eval.limit=50" if config.makes_own_problems else fix
        warnings.append(f"There is no eval set, so nothing will show whether the model improves. Add {fix}.")
    first = next(iter(sets.values()))[0]
    report = {
        "problems": [{"prompt": problem.prompt, "answer": problem.answer} for problem in dataset.read],
        "counts": {name: len(problems) for name, problems in sets.items()},
        "completions": sum(len(group.completions) for group in groups) if groups else None,
        "example": {
            "origin": first.origin,
            "prompt": first.prompt,
            "rendered": opening,
            "answer": first.answer,
        },
        **dict.fromkeys(("tokens", "max_tokens", "prompt_limit", "memory")),  # these need a model
        "memory_is_per_learner": config.cluster is not None,
        "tools": first.tools,
        "warnings": warnings,
    }
    return report if config.model is None else _with_model(report, config, sets, first)


def _rehearse(config: Config) -> tuple[Config, datasets.Dataset, Callable[[Problem], bool], str | None]:
    """Set up as `train` does, up to the weights. Return which problems need gold, and an episode's prompt."""
    log = logging.getLogger("offbeat")
    level = log.level
    log.setLevel(logging.ERROR)  # the report has its own, fuller warnings
    try:
        config = launch.with_new_output(config)
        if config.model is not None:
            with set_up(config) as setup:
                wants_gold = functools.partial(needs_gold, scorer=setup.inputs.scorer, config=config)
                return setup.config, setup.inputs.data, wants_gold, _opening(setup.inputs)
        check_settings(config)
        with open_scorer(config, task := load_envs(config)) as scorer:
            dataset = read_data(config, task)
            apart_from_eval(config, dataset, [])
            # These load torch, which a refusal of the data should not wait for.
            from offbeat.algorithms import Objective
            from offbeat.methods.mel import load_prompts

            Objective(config.algorithm)
            load_prompts(config.mel.prompts if config.mel else None)
            if not config.data.rollouts:
                train = with_gold(dataset.train, scorer, config)
                scorer.check(train if config.algorithm.learns_from_rewards else [], config.has_turns)
            return config, dataset, functools.partial(needs_gold, scorer=scorer, config=config), None
    finally:
        log.setLevel(level)


def _opening(inputs: Inputs) -> str | None:
    """Reset one environment, and return the prompt that its episode would start with."""
    from offbeat.envs.runner import RolloutRunner
    from offbeat.usercode import CallFailed

    if not inputs.train:
        return None
    problem = inputs.train[0].problem
    try:
        return RolloutRunner({}, inputs.scorer).run(inputs.envs.first_prompt(problem))
    except CallFailed as failure:
        raise InputError(f"An episode cannot start from {problem.origin}: {failure}. Fix it there.") from None


def _with_model(
    report: dict[str, Any], config: Config, sets: Mapping[str, list[Problem]], example: Problem
) -> dict[str, Any]:
    from offbeat import models
    from offbeat.commands.estimate import estimate_memory

    tokenizer, architecture = (
        models.load_tokenizer(ModelSettings.of(config)),
        models.load_architecture(ModelSettings.of(config)),
    )
    allow_pictures(tokenizer, config, itertools.chain(*sets.values()))
    limit = models.prompt_limit(architecture, config.rollout.max_tokens)
    eval_limit = models.prompt_limit(architecture, config.eval.max_tokens or config.rollout.max_tokens)
    tokens, warnings, longest, template = {}, [], 0, ChatTemplate(tokenizer, config.data)
    rendered = report["example"]["rendered"] or datasets.render_prompt(example, tokenizer, config.data)
    for name, problems in sets.items():
        room = limit if name in (TRAIN, ROLLOUTS) else eval_limit
        if not all(problem.prompt for problem in problems):  # each episode makes its own
            longest = max(longest, len(tokenizer.encode(rendered)))
            continue
        lengths, over = _lengths(template, problems, room)
        if warning := control_token_warning(template, problems):
            warnings.append(f"{name}: {warning}")
        tokens[name] = {"min": min(lengths), "median": statistics.median_low(lengths), "max": max(lengths)}
        tokens[name]["too_long"] = len(over)
        longest = max([longest, *(n for n in lengths if room is None or n <= room)])
        if over:
            warnings.append(
                f"{name}: {_count(over, problems)} are longer than the {room:,} tokens that fit, "
                f"and will be left out (first: {over[0].origin}). Shorten them, or lower rollout.max_tokens."
            )
    return report | {
        "example": report["example"] | {"rendered": rendered},
        "tokens": tokens,
        "max_tokens": config.rollout.max_tokens,
        "prompt_limit": limit,
        "memory": estimate_memory(config, architecture, longest),
        "warnings": report["warnings"] + warnings,
    }


def _lengths(
    template: ChatTemplate, problems: list[Problem], room: int | None
) -> tuple[list[int], list[Problem]]:
    """Give the prompts' lengths, and the problems that do not fit. A large set's lengths are those of a sample."""
    if len(problems) <= _MEASURED_IN_FULL:
        lengths = token_counts(template, problems)
        return lengths, [one for one, n in zip(problems, lengths, strict=True) if n > (room or n)]
    by_size = sorted(problems, key=lambda problem: len(str(problem.prompt)))
    sample = by_size[:200] + by_size[:: len(problems) // 1000] + by_size[-200:]
    over = [
        one for one, ids in encode_if_needed(template, problems, room) if ids and room and len(ids) > room
    ]
    return token_counts(template, sample), over


def _count(some: Sequence[Problem], problems: Sequence[Problem]) -> str:
    return f"{len(some):,} of {len(problems):,} problems"


def _identity(problem: Problem, for_program: bool) -> tuple[str, str]:
    """Identify a problem by its question and by the tools on offer."""
    return datasets.problem_identity(problem, for_program), repr(problem.tools)


def _repeats(name: str, problems: Sequence[Problem], identity: Identity) -> Iterator[str]:
    alike = defaultdict(list)
    for problem in problems:
        alike[identity(problem)].append(problem)
    repeated = [copies for copies in alike.values() if len(copies) > 1]
    if repeated:
        extra = [problem for copies in repeated for problem in copies[1:]]
        yield (
            f"{name}: {_count(extra, problems)} repeat an earlier prompt (first: {extra[0].origin} repeats "
            f"{repeated[0][0].origin}). Each copy counts; remove them to weigh all problems equally."
        )
    by_answer = ({problem.answer: problem for problem in copies if problem.answer} for copies in repeated)
    if clashes := [list(answers.values()) for answers in by_answer if len(answers) > 1]:
        first, second = clashes[0][:2]
        yield (
            f"{name}: prompts with clashing answers: {len(clashes):,} (first: {shown(first.answer)} in "
            f"{first.origin}, but {shown(second.answer)} in {second.origin}). Keep the right one."
        )


def _bad_golds(name: str, problems: Sequence[Problem], config: Config) -> Iterator[str]:
    if missing := [problem for problem in problems if problem.answer is None]:
        fate = "be left out of training" if name == TRAIN else "get a prediction but no score"
        columns = ", ".join(missing[0].columns)
        fix = f" Name its column with data.answer_key: {columns}." if len(missing) == len(problems) else ""
        yield (
            f"{name}: {_count(missing, problems)} have no gold answer, and will {fate} "
            f"(first: {missing[0].origin}).{fix}"
        )
    by_source = {problem.source: config.rewards_of(problem.source) for problem in problems}
    for source, reward in ((source, reward) for source, own in by_source.items() for reward in own):
        with_golds = [one for one in problems if one.source == source and one.answer is not None]
        reasons, by_kind = rewards.gold_faults(reward, with_golds), defaultdict(list)
        for problem, reason in zip(with_golds, reasons, strict=False):
            if reason:
                by_kind[reason.partition(":")[0]].append((problem, reason))
        tried = problems if len(reasons) == len(with_golds) else with_golds[: len(reasons)]
        for unsuited in list(by_kind.values())[:3]:
            first, reason = unsuited[0]
            yield (
                f"{name}: {_count([problem for problem, _ in unsuited], tried)} have a gold that does not suit "
                f"reward={reward.fn} (first: {shown(first.answer)} in {first.origin}): {reason}."
            )


def _rollout_warnings(groups: Sequence[datasets.RecordedGroup]) -> Iterator[str]:
    completions = [completion for group in groups for completion in group.completions]

    def differ(some: Sequence[dict[str, Any]]) -> bool:
        return len({done["reward"] for done in some} - {None}) > 1

    lone_differ = differ([group.completions[0] for group in groups if len(group.completions) == 1])
    flat = [one for one in groups if not (differ(one.completions) if one.completions[1:] else lone_differ)]
    if flat:
        yield (
            f"{ROLLOUTS}: {len(flat):,} of {len(groups):,} groups have no two different rewards, and so no "
            f"advantage (first: {flat[0].problem.origin}). A prompt needs a better and a worse completion."
        )
    if unscored := [completion for completion in completions if completion["reward"] is None]:
        yield (
            f"{ROLLOUTS}: {len(unscored):,} of {len(completions):,} completions have no reward, and get no "
            f"advantage (first: {unscored[0]['origin']})."
        )
    if bare := [completion for completion in completions if completion["logprobs"] is None]:
        yield (
            f"{ROLLOUTS}: {len(bare):,} of {len(completions):,} completions have no logprobs (first: "
            f"{bare[0]['origin']}). A method that needs them takes them from the starting model."
        )


def describe(report: Mapping[str, Any]) -> str:
    """Write the report out for people."""
    sections = [
        _describe_sets(report),
        _describe_example(report["example"]),
        _describe_memory(report["memory"], report["memory_is_per_learner"]),
    ]
    warnings = "".join(f"\n  - {warning}" for warning in report["warnings"])
    return printable("\n\n".join([*sections, f"Warnings{warnings}" if warnings else "No warnings."]))


def _describe_sets(report: Mapping[str, Any]) -> str:
    lines, width = ["Problems"], max(map(len, report["counts"]))
    for name, count in report["counts"].items():
        line = f"  {name:<{width}}  {count:>7,}"
        if name == ROLLOUTS:
            line += f" groups, {report['completions']:,} completions"
        if name in (report["tokens"] or ()):
            line += "   prompt tokens: {min:,} to {max:,}, median {median:,}".format(**report["tokens"][name])
        lines.append(line)
    if report["max_tokens"] is not None:
        lines.append(f"  Up to {report['max_tokens']:,} tokens may follow a prompt (rollout.max_tokens).")
    if report["prompt_limit"] is not None:
        lines.append(f"  The model has room for prompts of {report['prompt_limit']:,} tokens.")
    return "\n".join(lines)


def _describe_example(example: Mapping[str, Any]) -> str:
    text, how = example["rendered"], "as the model sees it"
    if text is None:
        text, how = example["prompt"], "before any chat template"
    if not isinstance(text, str):
        text = "\n".join(f"[{message['role']}] {message['content']}" for message in text)
    gold = "(none)" if example["answer"] is None else example["answer"]
    return (
        f"The first prompt ({example['origin']}), {how}\n{_quoted(text)}\n\nIts gold answer\n{_quoted(gold)}"
    )


def _quoted(text: str) -> str:
    if len(text) > _SHOWN_CHARS:
        half = _SHOWN_CHARS // 2
        text = (
            f"{text[:half]}\n[{len(text) - 2 * half:,} characters not shown; --json has them]\n{text[-half:]}"
        )
    return textwrap.indent(text.removesuffix("\n"), "  | ", lambda _: True)


def _describe_memory(memory: Mapping[str, float] | None, per_learner: bool) -> str:
    if memory is None:
        return (
            "No model is set, so the chat template, token lengths and memory are not checked. Add model=NAME."
        )
    parts = (f"\n  {gib:6.1f}  {part}" for part, gib in memory.items() if part != "total")
    return f"Memory: about {memory['total']:.1f} GiB{' on each learner' * per_learner}{''.join(parts)}"
