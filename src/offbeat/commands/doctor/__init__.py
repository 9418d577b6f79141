"""`offbeat doctor` checks and times each fast path on this machine, with random models and no network."""

from offbeat.commands.doctor.checks import describe_machine, run_checks
