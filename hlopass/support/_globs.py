"""Globs over the names of arguments and weights."""

from fnmatch import fnmatchcase


def matches_glob(name: str, glob: str) -> bool:
    """Brackets are also taken as they stand, as in `batch['ids']`."""
    return fnmatchcase(name, glob) or fnmatchcase(name, glob.replace("[", "[[]"))
