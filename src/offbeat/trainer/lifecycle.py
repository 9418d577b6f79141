"""Builds a trainer and sees it to its end, so that however a run ends, its folder says so and can be resumed."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from safetensors import SafetensorError

from offbeat.config import load_config
from offbeat.console.signals import Stop
from offbeat.errors import InputError, Interrupted, LearnerLost, RunError
from offbeat.policy import Policy
from offbeat.runs import Run
from offbeat.runs.checkpoints import Checkpoints
from offbeat.runs.files import remove
from offbeat.runs.writer import RunWriter
from offbeat.trainer.checkpointer import Checkpointer
from offbeat.trainer.feeder import Feeder, OverlappingFeeder
from offbeat.trainer.listeners import HealthMonitor, Listener, MetricsLogger
from offbeat.trainer.loop import Trainer
from offbeat.trainer.progress import Progress
from offbeat.trainer.setup import Setup

log = logging.getLogger("offbeat")

_RESTARTS = 3  # from one and the same checkpoint


def train(
    setup: Setup,
    open_run: Callable[[dict[str, Any]], Run],
    checkpoint: int | None,
    progress: Progress,
    others: Sequence[Listener],
) -> None:
    """Train from a checkpoint. `open_run` gets the hardware once the weights have loaded, and readies the folder.

    A cluster that loses a learner has lost part of the weights, so it starts again from its last checkpoint.
    """
    config, stop, run, restarts = setup.config, Stop(), None, []
    while True:
        if config.cluster:
            progress.say("Starting the cluster's workers.")
        tokenizer = setup.inputs.renderer.tokenizer
        with Policy(config, tokenizer, setup.method.models, progress.on_tokens, stop.check) as policy:
            # Absolute, since a user's thread may call os.chdir at any moment.
            run = run or Run(open_run(policy.hardware).path.absolute())
            try:
                with stop.on_signals():
                    return run_to_end(
                        build_trainer(setup, policy, run, checkpoint, progress, stop, others), run
                    )
            except LearnerLost as lost:
                setup.inputs.envs.abandon()
                restarts.append(checkpoint := Checkpoints(run.path).newest_good())
                where = f"from step {checkpoint or 0}"
                if restarts.count(checkpoint) > _RESTARTS or stop.requested:
                    raise RunError(f"{lost} `offbeat resume {run.path}` tries again {where}.") from lost
                log.warning("%s Resuming %s.", lost, where)
                if lost.micro_batch_tokens:
                    config = load_config(config, {"optim.micro_batch_tokens": lost.micro_batch_tokens})


def build_trainer(
    setup: Setup,
    policy: Policy,
    run: Run,
    checkpoint: int | None,
    progress: Progress,
    stop: Stop,
    others: Sequence[Listener],
) -> Trainer:
    checkpointer = Checkpointer(run, setup.config, policy.learner, checkpoint)
    state = checkpointer.restore()
    count = sum(weight.shape.numel() for weight in checkpointer.tensors["weights"].values())
    progress.say(f"Training {count:,} weights{' in LoRA adapters' if setup.config.lora else ''}.")
    listeners = [MetricsLogger(run.path, setup.config, state), progress, HealthMonitor(setup.config, state)]
    feeder = (OverlappingFeeder if setup.config.schedule.max_staleness else Feeder)(
        setup, policy, state, stop
    )
    return Trainer(setup, policy, feeder, state, checkpointer, [*listeners, *others], stop)


def run_to_end(trainer: Trainer, run: Run) -> None:
    status, checkpointer = "failed", trainer.checkpointer
    trainer.tell("on_open", run)
    trainer.tell("on_start", trainer.state.step, trainer.setup.config.steps)
    try:
        trainer.train()
        trainer.tell("on_activity", "saving")
        try:
            checkpointer.save_model()  # first, since a checkpoint is three times its size
        except (OSError, SafetensorError):
            trainer.checkpoint()
            raise
        trainer.checkpoint()
        remove(trainer.state.buffer.folder)
        status = "finished"
    except Interrupted as stop:  # raised only between updates
        trainer.checkpoint()
        status, message = "interrupted", f"Stopped. {checkpointer.how_to_resume()}"
        if isinstance(stop.__cause__, SystemExit):  # a callback's, which keeps its exit status
            log.warning(message)
            raise stop.__cause__ from None
        raise Interrupted(message) from None
    except KeyboardInterrupt:  # may have come in the middle of one
        status = "interrupted"
        checkpointer.abandon()
        raise
    except (RunError, InputError) as error:
        if trainer.state.step and not isinstance(error, LearnerLost):
            trainer.checkpoint()
        raise
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot write to {run.path} ({error}). With room, {checkpointer.how_to_resume()}"
        ) from error
    finally:
        try:
            checkpointer.settle()
        finally:
            checkpointer.abandon()
        trainer.tell("close")
        with contextlib.suppress(OSError):
            trainer.tell("flush")
            RunWriter(run.path).update(status=status)
