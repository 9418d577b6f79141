"""This module loads a user's own function, which is named as `file.py:function`."""

import atexit
import contextlib
import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from offbeat.config.plugins import FROM_PYTHON, split_plugin
from offbeat.errors import InputError
from offbeat.seeds import derive_seed
from offbeat.usercode.process import restoring_process, users_code

_PREFIX = "offbeat_plugin_"


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Surrounds a run, an evaluation or the like, and leaves the process as it was.

    The user's files, and the neighbours that they import, are unloaded, so that the next job starts afresh.
    """
    modules, paths = set(sys.modules), set(sys.path)
    try:
        with restoring_process():
            yield
    finally:
        new = {name: getattr(sys.modules[name], "__dict__", {}) for name in set(sys.modules) - modules}
        files = {name: Path(found["__file__"]) for name, found in new.items() if found.get("__file__")}
        folders = {file.parent for name, file in files.items() if name.startswith(_PREFIX)}
        for name, file in files.items():
            top = name.partition(".")[0]
            beside = any(file == f / f"{top}.py" or file.is_relative_to(f / top) for f in folders)
            if name.startswith(_PREFIX) or beside:
                del sys.modules[name]
                # A package without an __init__.py stays, and would hand out the old module.
                package, _, child = name.rpartition(".")
                new.get(package, {}).pop(child, None)
        sys.path[:] = [path for path in sys.path if path in paths or Path(path) not in folders]


def load_plugin(spec: Any, key: str) -> Callable[..., Any]:
    """Imports the function that `spec` names, unless it is one. `key` is its config key, for error messages."""
    if callable(spec):
        return spec
    if spec.startswith(FROM_PYTHON):
        raise InputError(
            f"{key}: {spec.removeprefix(FROM_PYTHON)} was passed in from Python, so it cannot be loaded again. "
            f"Pass it as {key}= to offbeat.resume, offbeat.evaluate or offbeat.train."
        )
    parts = split_plugin(spec)
    if parts is None:
        raise InputError(f"{key}: {spec!r} should look like my_file.py:my_function.")
    path, name = parts
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Paths start from the current folder.")
    function = getattr(_import_file(path.resolve(), key), name, None)
    if not callable(function):
        raise InputError(f"{key}: {path} defines no function or class called {name}.")
    return function


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _import_file(path: Path, key: str) -> Any:
    source = path.read_bytes()
    # Two functions from one file share a module, and an edited file is imported afresh.
    module_name = f"{_PREFIX}{derive_seed(str(path), source.hex()):x}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
    _share_with_workers(module_name, path, source)
    try:
        with users_code():
            exec(compile(source, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        del sys.modules[module_name]
        raise InputError(f"{key}: importing {path} failed with {type(error).__name__}: {error}") from error
    return module


def _share_with_workers(module_name: str, path: Path, source: bytes) -> None:
    """Lets a process started by `spawn` or `forkserver`, which gets our `sys.path`, import the module by name."""
    folder = _workers_folder().name
    code = f"__file__ = {str(path)!a}\nexec(compile({source!r}, __file__, 'exec'))\n"
    Path(folder, f"{module_name}.py").write_text(code)
    if folder not in sys.path:
        sys.path.append(folder)


@functools.cache
def _workers_folder() -> tempfile.TemporaryDirectory[str]:
    atexit.register((folder := tempfile.TemporaryDirectory(prefix="offbeat-")).cleanup)
    return folder
