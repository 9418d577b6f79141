"""Times the release on a case. Its source comes first on this process's path, so the module names are its own."""

import sys
import time
from unittest.mock import patch

from offbeat.jobs import launch
from offbeat.progress import Progress
from offbeat.sampling import make_sampler

from benchmarks.speed.case import GROUP, Case, Result, serve
from benchmarks.speed.stopwatch import Stopwatch, loader
from offbeat import workers
from offbeat.models import load_policy, load_tokenizer


def train(case: Case) -> Result:
    stopwatch, progress = Stopwatch(case), Progress()
    progress.start, progress.step = stopwatch.start, stopwatch.lap
    with patch.object(workers, "load_policy", loader(load_policy, case.full_length)):
        return stopwatch.run(launch.start, progress)


def decode(case: Case) -> Result:
    config, rows, drawn = case.config(), GROUP * len(case.prompt_ids), []
    policy = loader(load_policy, full_length=True)(config, load_tokenizer(config), trainable=False)
    sampler = make_sampler(policy, config, lambda count: drawn.append((count, time.perf_counter())))
    sampler.sample(case.but(max_tokens=3).requests())  # This warms it up, as on our side.
    drawn.clear()
    sampler.sample(case.requests())
    times = [at for count, at in drawn if count == rows]  # The first is the end of the prefill.
    if not times:
        sys.exit(f"The sampler never had all {rows} rows in one batch.")
    return {"step": (times[-1] - times[0]) / (len(times) - 1)}


if __name__ == "__main__":
    serve(train, decode)
