"""Read and validate the targets' files, as plain tables that each have all of their rates."""

import dataclasses
import tomllib
from importlib.resources.abc import Traversable
from typing import Any

from schedules.loading.migration import migrated
from schedules.loading.records import Rates
from schedules.loading.validation import problems_in

Table = dict[str, Any]


class TargetFileError(ValueError):
    """A target's file is wrong. The message names the file, and the key if there is one."""

    def __init__(self, file: Traversable, *problems: str) -> None:
        super().__init__("\n".join(f"{file}: {problem}" for problem in problems))


def read_folder(folder: Traversable) -> dict[str, Table]:
    """By the chip's name. Each table's `rates` also holds what the file fitted and what it borrows."""
    files: dict[str, Traversable] = {}
    tables: dict[str, Table] = {}
    for file in _target_files(folder):
        table = _validated(file)
        name = table["chip"]["name"]
        if name in files:
            raise TargetFileError(file, f"chip.name: {name!r} is also the name in {files[name].name}")
        files[name], tables[name] = file, table

    def rates(name: str, borrowers: tuple[str, ...]) -> dict[str, float]:
        """What was fitted comes before what is stated, and that before what is borrowed."""
        table, chain = tables[name], (*borrowers, name)
        own = table.get("rates", {}) | table.get("fitted", {})
        if (lender := table.get("borrows")) is None:
            required = (
                rate.name for rate in dataclasses.fields(Rates) if rate.default is dataclasses.MISSING
            )
            if missing := [rate for rate in required if rate not in own]:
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


def _target_files(folder: Traversable) -> list[Traversable]:
    """Not an editor's backups and locks, nor what a file manager leaves."""
    named = (each for each in folder.iterdir() if each.name.lower().endswith(".toml") and each.name[0] != ".")
    return sorted((each for each in named if not each.is_dir()), key=lambda file: file.name)


def _validated(file: Traversable) -> Table:
    try:
        table = migrated(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise TargetFileError(file, f"is not UTF-8 text: {error}") from None
    except OSError as error:
        raise TargetFileError(file, f"cannot be read: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise TargetFileError(file, f"is not valid TOML: {error}") from None
    if problems := problems_in(table):
        raise TargetFileError(file, *problems)
    return table
