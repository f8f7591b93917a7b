"""Imports the Python that `--bind` and `--plugin` name, and reports exceptions from users' code.

A user's file imports the files beside it, and not those of the same name in another folder. That takes work:
Python has one table of modules for a process, so two kernels that each `import config` would share one.
"""

from __future__ import annotations

import hashlib
import importlib
import pkgutil
import site
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from hlopass.errors import HlopassError, SourceLocation

_PACKAGE = Path(__file__).resolve().parent.parent
_LIBRARY_FOLDERS = ("/jax/", "/jaxlib/", "/importlib/")
_USER_PREFIX = "_hlopass_user_"
_LOCK = threading.RLock()
# For each folder, this holds its modules whose names another folder's have taken.
_SET_ASIDE: dict[Path, dict[str, ModuleType]] = {}


def user_frames(error: BaseException) -> list[str]:
    """A note that shows where in the user's own code `error` was raised, if there is such a place."""
    return [
        f"in {frame.name} at {frame.filename}:{frame.lineno}" + (f"\n{frame.line}" if frame.line else "")
        for frame in traceback.extract_tb(error.__traceback__)
        if _is_the_users(frame.filename)
    ]


def _is_the_users(filename: str) -> bool:
    ours = (f"{_PACKAGE}/", f"{(_PACKAGE / 'passes').resolve()}/", "<frozen")
    is_installed = "-packages/" in filename or "/lib/" in filename
    is_library = is_installed and any(folder in filename for folder in _LIBRARY_FOLDERS)
    return not (filename.startswith(ours) or filename.endswith("/contextlib.py") or is_library)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def import_user_module(reference: str) -> ModuleType:
    """Import `path/to/file.py`, once, or `package.module`."""
    is_file = reference.endswith(".py") or "/" in reference
    if is_file and not Path(reference).is_file():
        raise HlopassError("cannot import: no such file", SourceLocation(reference))
    try:
        if is_file:
            return _import_file(Path(reference).resolve())
        _search_last(Path.cwd())
        return importlib.import_module(reference)
    except HlopassError:
        raise
    except (Exception, SystemExit) as error:
        place = SourceLocation(reference, (error.lineno or 0) if isinstance(error, SyntaxError) else 0, 1)
        raise HlopassError(f"cannot import: {summary(error)}", place, user_frames(error)) from error


def _search_last(folder: Path) -> None:
    """Let the user's code import its neighbours, without shadowing any installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    name = f"{_USER_PREFIX}{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        _search_last(path.parent)
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module  # Dataclasses look their module up while it runs.
        try:
            with importing_beside(module):
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class _Neighbours:
    """Finds a folder's modules ahead of all others, except those that are installed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names = {found.name for found in pkgutil.iter_modules([str(folder)])} - {"hlopass", "__main__"}

    def provides(self, name: str) -> bool:
        if name not in self._names or name in sys.stdlib_module_names:
            return False
        return PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()]) is None

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.folder)]) if self.provides(name) else None

    def impostors(self) -> set[str]:
        """Return the names of this folder's modules that are loaded from somewhere else."""
        loaded = {name: sys.modules[name] for name in self._names if name in sys.modules}
        homes = {name: getattr(module, "__file__", None) for name, module in loaded.items()}
        return {
            name
            for name, home in homes.items()
            if home and _folder_of(Path(home)) != self.folder and self.provides(name)
        }


def _folder_of(file: Path) -> Path:
    return (file.parent.parent if file.stem == "__init__" else file.parent).resolve()


def _take_out(names: set[str]) -> dict[str, ModuleType]:
    """Remove these modules and their submodules from Python's table."""
    found = [name for name in sys.modules if name.partition(".")[0] in names] if names else []
    return {name: sys.modules.pop(name) for name in found}


@contextmanager
def importing_beside(module: ModuleType | None) -> Iterator[None]:
    """In this block, imports are those of `module`'s folder, if `import_user_module` loaded its file."""
    if module is None or not module.__name__.startswith(_USER_PREFIX):
        yield
        return
    neighbours = _Neighbours(Path(str(module.__file__)).parent)
    with _LOCK:
        own, contested = _SET_ASIDE.setdefault(neighbours.folder, {}), neighbours.impostors()
        displaced = _take_out(contested)
        sys.modules.update({name: kept for name, kept in own.items() if name.partition(".")[0] in contested})
        sys.meta_path.insert(0, neighbours)
        try:
            yield
        finally:
            sys.meta_path.remove(neighbours)
            own.update(_take_out(contested))
            sys.modules.update(displaced)
