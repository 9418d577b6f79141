"""Print the settings under which a run's student gets a quarter of its samples: `quarter.py RUN`.

The student takes as many steps as the run did, on fresh samples, with one answer to each prompt.
"""

import sys

import offbeat

if __name__ == "__main__":
    run = offbeat.Run(sys.argv[1])
    rollout = run.config.rollout
    print(
        f"base={run.path}/config.yaml teacher={run.path} steps={len(run.metrics)}",
        f"rollout.prompts={rollout.prompts * rollout.group_size // 4} rollout.group_size=1",
        "schedule.sync_interval=1 data.order=shuffled eval.every=0 eval.patience=null",
        "log.kl_share=0 checkpoint.best=false",
    )
