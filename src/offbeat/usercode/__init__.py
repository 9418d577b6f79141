"""This package loads users' files, and is the one way to call their functions."""

from offbeat.usercode.calls import Call, Caller, CallFailed, TimedOut, is_async
from offbeat.usercode.loading import job, load_plugin, name_of
from offbeat.usercode.process import after_job, users_code
