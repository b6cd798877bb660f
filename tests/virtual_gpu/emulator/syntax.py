"""Cut the text of a PTX module into its functions, their statements and its variables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:loc|file)\b.*", re.MULTILINE)
_HEADER = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)[^{;]*\{"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]*;)")
_VARIABLE = r"\s+(?:\.align (\d+) )?\.[a-z](\d+) (?:\.ptr (?:\.\w+ )?\.align \d+ )?([\w$]+)(?:\[(\d*)\])?"


@dataclass(frozen=True)
class Variable:
    name: str
    size: int
    alignment: int
    contents: bytes


@dataclass(frozen=True)
class Statement:
    line: int
    text: str
    """A brace, a label with its colon, or a directive or an instruction without its semicolon."""


@dataclass(frozen=True)
class Function:
    results: list[Variable]
    parameters: list[Variable]
    body: list[Statement]


@dataclass(frozen=True)
class Module:
    kernel: Function
    functions: dict[str, Function]
    constants: list[Variable]
    shared_names: list[str]
    """Each names the start of the block's shared memory."""


def parse(ptx: str) -> Module:
    text = _without_jump_tables(_IGNORED.sub("", ptx))
    kernels, functions = [], {}
    for header in _HEADER.finditer(text):
        results, parameters = (variables("param", header[part] or "") for part in ("results", "parameters"))
        function = Function(results, parameters, list(_body(text, header.end())))
        if header["kind"] == "entry":
            kernels.append(function)
        else:
            functions[header["name"]] = function
    if len(kernels) != 1:
        raise ValueError(f"the module has {len(kernels)} kernels, not one")
    shared_names = re.findall(r"\.extern \.shared .*?(\w+)\[\]", text)
    return Module(kernels[0], functions, variables("global|const", text), shared_names)


def variables(spaces: str, text: str) -> list[Variable]:
    """Those that `text` declares in a state space that matches the pattern `spaces`."""
    found = re.findall(rf"(?<![\w:])(?<!\.ptr )\.(?:{spaces}){_VARIABLE}(?: = \{{(.*?)\}})?", text)
    return [_variable(*each) for each in found]


def _variable(alignment: str, bits: str, name: str, count: str, values: str) -> Variable:
    item_bytes = int(bits) // 8
    numbers = (int(each, 0) % 256**item_bytes for each in values.split(",") if each.strip())
    contents = b"".join(number.to_bytes(item_bytes, "little") for number in numbers)
    return Variable(name, item_bytes * int(count or 1), int(alignment or item_bytes), contents)


def _body(text: str, position: int) -> Iterator[Statement]:
    """From just inside a function's opening brace, up to its closing one."""
    line, depth = text.count("\n", 0, position) + 1, 1
    while found := _STATEMENT.match(text, position):
        depth += (found[1] == "{") - (found[1] == "}")
        if not depth:
            return
        if words := found[1].removesuffix(";").split():
            yield Statement(line + text.count("\n", position, found.start(1)), " ".join(words))
        position, line = found.end(), line + found[0].count("\n")


def _without_jump_tables(text: str) -> str:
    """Each brx.idx becomes a chain of comparisons on the same line."""
    if "brx.idx" not in text:
        return text
    tables = dict(re.findall(r"([\w$]+):\s*\.branchtargets([^;]*);", text))

    def chain(found: re.Match[str]) -> str:
        targets = enumerate(tables[found[2]].replace(",", " ").split())
        tests = " ".join(f"setp.eq.u32 taken, {found[1]}, {i}; @taken bra {label};" for i, label in targets)
        return f"{{ .reg .pred taken; {tests} trap; }}"

    return re.sub(r"brx\.idx(?:\.uni)?[ \t]+(\S+), ([\w$]+);", chain, text)
