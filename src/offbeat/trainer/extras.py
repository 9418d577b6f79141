"""Say which extra a config needs, before anything is loaded."""

import importlib.util

from offbeat.config import Config
from offbeat.errors import InputError


def check_installed(config: Config) -> None:
    needs: list[tuple[str, str, str]] = [
        (f"log.trackers names {name}, which", name, name) for name in config.log.trackers
    ]
    if config.cluster:
        needs.append(("cluster needs Ray, which", "ray", "cluster"))
    elif config.rollout.engine == "vllm":  # on a cluster, only the samplers' machines need it
        needs.append(("rollout.engine is vllm, which", "vllm", "vllm"))
    for why, package, extra in needs:
        spec = importlib.util.find_spec(package)
        # A folder of logs called `wandb` in the working directory is found too, but has no origin.
        if spec is None or spec.origin is None:
            raise InputError(f"{why} is not installed. Run: pip install 'offbeat[{extra}]'")
