"""Read the targets' files into plain tables, each with all of its rates.

A file is validated as it is read, unless its digest is listed in `SHA256SUMS`. The listed files are the
shipped ones, which a test validates, so that they load fast and from a checkout that lacks pydantic.
"""

import hashlib
import tomllib
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from schedules.loading.migration import migrated

Table = dict[str, Any]

DIGESTS = "SHA256SUMS"


class TargetFileError(ValueError):
    """A target's file is wrong. The message names the file, and the key if there is one."""

    def __init__(self, file: Traversable, *problems: str) -> None:
        super().__init__("\n".join(f"{file}: {problem}" for problem in problems))


def read_folder(folder: Traversable, required_rates: list[str]) -> dict[str, Table]:
    """By the chip's name. Each table's `rates` also holds what the file fitted and what it borrows."""
    listing = folder / DIGESTS
    listed = listing.read_text(encoding="utf-8").split() if listing.is_file() else []
    files: dict[str, Traversable] = {}
    tables: dict[str, Table] = {}
    for file in _target_files(folder):
        text = _text(file)
        table = _parsed(file, text) if _digest(text) in listed else _validated(file, text)
        name = table["chip"]["name"]
        if name in files:
            raise TargetFileError(file, f"chip.name: {name!r} is also the name in {files[name].name}")
        files[name], tables[name] = file, table

    def rates(name: str, borrowers: tuple[str, ...]) -> dict[str, float]:
        """What was fitted comes before what is stated, and that before what is borrowed."""
        table, chain = tables[name], (*borrowers, name)
        own = table.get("rates", {}) | table.get("fitted", {})
        if (lender := table.get("borrows")) is None:
            if missing := [rate for rate in required_rates if rate not in own]:
                problems = (f"rates.{rate}: is missing, and the file borrows nothing" for rate in missing)
                raise TargetFileError(files[name], *problems)
            return own
        if lender not in tables:
            known = ", ".join(tables)
            raise TargetFileError(files[name], f"borrows: unknown target {lender!r}; the targets are {known}")
        if lender in chain:
            raise TargetFileError(files[name], f"borrows: goes in a circle, {' -> '.join((*chain, lender))}")
        return rates(lender, chain) | own

    return {name: table | {"rates": rates(name, ())} for name, table in tables.items()}


def write_digests(folder: Path) -> None:
    """Validate every file, and list it as validated. `sha256sum` writes the same format."""
    lines = []
    for file in _target_files(folder):
        text = _text(file)
        _validated(file, text)
        lines.append(f"{_digest(text)}  {file.name}\n")
    (folder / DIGESTS).write_text("".join(lines), encoding="utf-8")


def _target_files(folder: Traversable) -> list[Traversable]:
    """Not an editor's backups and locks, nor what a file manager leaves."""
    named = (each for each in folder.iterdir() if each.name.endswith(".toml") and each.name[0] != ".")
    return sorted((each for each in named if not each.is_dir()), key=lambda file: file.name)


def _text(file: Traversable) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TargetFileError(file, f"is not UTF-8 text: {error}") from None
    except OSError as error:
        raise TargetFileError(file, f"cannot be read: {error.strerror}") from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _parsed(file: Traversable, text: str) -> Table:
    try:
        return migrated(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise TargetFileError(file, f"is not valid TOML: {error}") from None


def _validated(file: Traversable, text: str) -> Table:
    table = _parsed(file, text)
    try:
        from schedules.loading.validation import problems_in
    except ModuleNotFoundError as error:
        raise TargetFileError(file, f"is new or edited, and checking it needs {error.name}") from None
    if problems := problems_in(table):
        raise TargetFileError(file, *problems)
    return table
