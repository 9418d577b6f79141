"""Teach SmolLM2-135M to say four words backwards, with a training loop of your own: `python own_loop.py`."""

import random
import statistics

import offbeat

TRAIN_WORDS = """cat dog sun tree book rain fish moon milk door ship road bird king salt wind fire rose lamp coat
    bed cup map key box leaf star rock sand snow corn rice bean cake soup wolf bear duck frog goat hill lake"""
TEST_WORDS = "cow pig bee owl fox hen sea ice oil tea jam nut bag pot fan net bus van boat bike coin card"


def exchange(words):
    question = {"role": "user", "content": f"Reverse: {', '.join(words)}"}
    return [question, {"role": "assistant", "content": ", ".join(reversed(words))}]


def problems(words, count, seed):
    """Give prompts, which each show two examples first, and their answers."""
    examples = exchange(["red", "car", "hat", "arm"]) + exchange(["pen", "egg", "sky", "toy"])
    draws = random.Random(seed)
    pairs = [exchange(draws.sample(words.split(), 4)) for _ in range(count)]
    return [[*examples, question] for question, _ in pairs], [answer["content"] for _, answer in pairs]


def accuracy(policy):
    prompts, answers = problems(TEST_WORDS, 200, seed=0)
    groups = policy.sample(prompts, max_tokens=14, temperature=0)
    return statistics.fmean(group[0].text == answer for group, answer in zip(groups, answers, strict=True))


with offbeat.load("HuggingFaceTB/SmolLM2-135M-Instruct") as policy:
    print(f"Accuracy on new words before training: {accuracy(policy):.1%}")
    for step in range(15):
        prompts, answers = problems(TRAIN_WORDS, 4, seed=step)
        groups = policy.sample(prompts, n=8, max_tokens=14, seed=step)
        samples = [sample for group in groups for sample in group]
        tokens = sum(len(sample.token_ids) for sample in samples)  # dividing by it makes the loss a mean
        advantages, means = [], []
        for group, answer in zip(groups, answers, strict=True):
            rewards = [float(sample.text == answer) for sample in group]
            means.append(statistics.fmean(rewards))
            advantages += [(reward - means[-1]) / tokens for reward in rewards]
        policy.forward_backward(samples, advantages, loss="rec-oneside-nois")
        grad_norm = policy.optim_step(lr=1e-5)
        print(f"step {step}: reward {statistics.fmean(means):.2f}, gradient norm {grad_norm:.2f}")
    print(f"Accuracy on new words after training: {accuracy(policy):.1%}")
    policy.save("reverser")
