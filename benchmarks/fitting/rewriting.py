"""Write fitted constants into a target's file, and leave the rest of it as it was."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomlkit
from tomlkit.items import Comment, Table

_COMMENT_WIDTH = 108


def rewrite(file: Path, constants: Mapping[str, float], sources: Sequence[str]) -> None:
    """Constants that these timings say nothing of keep their values, under their own credit."""
    document = tomlkit.parse(file.read_text(encoding="utf-8-sig"))
    credit = f"Written by `python -m benchmarks.fit`, from timings by {' and '.join(sources)}."
    fitted = tomlkit.table()
    _append(fitted, textwrap.wrap(credit, _COMMENT_WIDTH, break_on_hyphens=False), constants)
    for comments, earlier in _paragraphs(document.get("fitted", tomlkit.table())):
        if kept := {name: value for name, value in earlier.items() if name not in constants}:
            fitted.add(tomlkit.nl())
            _append(fitted, comments, kept)
    document["fitted"] = fitted
    file.write_text(tomlkit.dumps(document), encoding="utf-8")


def _append(table: Table, comments: Sequence[str], constants: Mapping[str, float]) -> None:
    for line in comments:
        table.add(tomlkit.comment(line))
    for name, value in constants.items():
        table.add(name, value)


def _paragraphs(table: Table) -> list[tuple[list[str], dict[str, float]]]:
    """Each earlier fit: the lines of its credit, and the constants below them."""
    paragraphs: list[tuple[list[str], dict[str, float]]] = [([], {})]
    for key, item in table.value.body:
        if isinstance(item, Comment):
            if paragraphs[-1][1]:
                paragraphs.append(([], {}))
            paragraphs[-1][0].append(item.trivia.comment.lstrip("# "))
        elif key is not None:
            paragraphs[-1][1][key.key] = item
    return paragraphs
