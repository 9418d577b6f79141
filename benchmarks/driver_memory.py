"""The driver's peak memory against the model's size: `python -m benchmarks.driver_memory [OVERRIDE...]`.

A random Llama takes a step on one sampler and two learners, is saved, and is resumed for another step.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTHS = (128, 768, 1536)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_model(folder: Path, width: int) -> int:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    architecture = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=4, tie_word_embeddings=True, **shape
    )
    model = transformers.LlamaForCausalLM(architecture)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model.num_parameters()


def drive(folder: Path, overrides: list[str]) -> dict[str, float]:
    from offbeat.config import load_config, parse_overrides
    from offbeat.trainer import launch

    (folder / "reward.py").write_text("def length(completions):\n    return list(map(len, completions))\n")
    settings = {
        "model": str(folder / "model"),
        "data": {"train": "arithmetic"},
        "reward": f"{folder / 'reward.py'}:length",
        "rollout": {"prompts": 2, "group_size": 2, "max_tokens": 4},
        "cluster": {"samplers": 1, "learners": 2},
        "log": {"kl_share": 0},
        "dtype": "float32",
        "steps": 1,
        "output": folder / "run",
    }
    run = launch.resume(launch.start(load_config(settings, *parse_overrides(overrides))).path, {"steps": 2})
    saved = sum(file.stat().st_size for file in run.path.glob("checkpoints/step-000002/**/*.safetensors"))
    # Unlike ru_maxrss, this leaves out what the parent held when it started this process.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {"checkpoint": saved / 2**20, "peak": int(peak) / 2**10}


def main(overrides: list[str]) -> None:
    print("| Weights, millions | Checkpoint, MiB | The driver's peak, MiB |\n|---|---|---|")
    for width in WIDTHS:
        with tempfile.TemporaryDirectory() as folder:
            weights = save_model(Path(folder, "model"), width)
            command = [sys.executable, "-m", "benchmarks.driver_memory", "--drive", folder, *overrides]
            found = json.loads(subprocess.check_output(command).splitlines()[-1])
        print(f"| {weights / 1e6:.0f} | {found['checkpoint']:.0f} | {found['peak']:.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--drive"]:
        print(json.dumps(drive(Path(sys.argv[2]), sys.argv[3:])))
    else:
        main(sys.argv[1:])
