"""Turn a module into one list of instructions on numbered slots, as core/kernel.cpp reads it.

Every register and every distinct number gets a slot, so the core has one kind of operand. A call is replaced
by its callee's body, and its arguments and results are passed in local memory.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.virtual_gpu.emulator.syntax import Function, Module, Statement, Variable, variables

_SHARED_BASE = 1024
"""As in core/machine.h."""
_SPECIAL = (
    *("%tid.x", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z"),
    *("%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x"),
)
"""These have the first slots, which core/grid.cpp fills."""
_FIXED = {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1, "%cluster_ctarank": 0, "WARP_SZ": 32}
_INSTRUCTION = re.compile(r"(?:@(?P<negated>!?)(?P<guard>\S+) )?(?P<opcode>[\w.:]+)(?P<operands>.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+(?:\s*\|\s*[^,\s]+)?")
_CALL = re.compile(r"call\S* (?:\((?P<results>[^)]*)\) ?, ?)?(?P<name>[\w$]+) ?(?:, ?\((?P<arguments>.*)\))?")
_RETURN_LABEL = "$return"

Register = tuple[int, bool]
"""A slot, and whether the next one holds its upper half."""


@dataclass
class _Scope:
    """The names that a function or a pair of braces declares."""

    parent: "_Scope | None" = None
    local_top: int = 0
    """Where the next local variable may start."""
    is_wide: dict[str, bool] = field(default_factory=dict)
    """For each register, and for each family of numbered registers, such as `%r<>`."""
    registers: dict[str, Register] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    local_addresses: dict[str, int] = field(default_factory=dict)

    def outwards(self) -> Iterator["_Scope"]:
        scope: _Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def local_address(self, name: str) -> int | None:
        return next((x.local_addresses[name] for x in self.outwards() if name in x.local_addresses), None)


def layout(members: list[Variable], start: int = 0) -> tuple[dict[str, int], int]:
    """The aligned address of each variable, and the end of the last."""
    addresses = {}
    for each in members:
        addresses[each.name] = start + -start % each.alignment
        start = addresses[each.name] + each.size
    return addresses, start


def assemble(module: Module, constant_addresses: dict[str, int]) -> str:
    offsets, _ = layout(module.kernel.parameters)
    symbols = _FIXED | dict.fromkeys(module.shared_names, _SHARED_BASE) | constant_addresses | offsets
    assembler = _Assembler(module, symbols)
    assembler.place(module.kernel, _Scope())
    assembler.placed.append((Statement(0, "exit"), _Scope()))
    code = [assembler.instruction(*each) for each in assembler.placed]
    parameters = [f"{offsets[each.name]} {each.size}" for each in module.kernel.parameters]
    numbers = [f"{slot} {value}" for value, slot in assembler.numbers.items()]
    lists = (_counted(each) for each in (parameters, numbers, code))
    return " ".join([str(assembler.slots), str(assembler.local_bytes), *lists])


class _Assembler:
    def __init__(self, module: Module, symbols: dict[str, int]) -> None:
        self.functions, self.symbols = module.functions, symbols
        self.placed: list[tuple[Statement, _Scope]] = []
        self.numbers: dict[int, int] = {}
        self.slots, self.local_bytes = len(_SPECIAL), 0
        self.sink = self._allocate(wide=True)

    def place(self, function: Function, outermost: _Scope) -> None:
        """Append the function's instructions, and note its declarations and labels in their scopes."""
        scope = outermost
        for statement in function.body:
            text = statement.text
            if text == "{":
                scope = _Scope(scope, scope.local_top)
            elif text == "}":
                scope = scope.parent or outermost
            elif text.endswith(":"):
                scope.labels[text[:-1]] = len(self.placed)
            elif text.startswith("."):
                self._declare(text, scope)
            elif call := _CALL.fullmatch(text):
                self._place_call(call, statement.line, scope)
            elif text.endswith(("ret", "ret.uni")):
                jump = re.sub(r"ret(\.uni)?$", f"bra {_RETURN_LABEL}", text)
                self.placed.append((Statement(statement.line, jump), scope))
            else:
                self.placed.append((statement, scope))
        outermost.labels[_RETURN_LABEL] = len(self.placed)

    def instruction(self, statement: Statement, scope: _Scope) -> str:
        found = _INSTRUCTION.match(statement.text)
        assert found, statement
        opcode, texts = found["opcode"], _OPERAND.findall(found["operands"])
        guard = self._register(found["guard"], opcode, scope)[0] if found["guard"] else -1
        if ".param" in opcode and any(scope.local_address(_words(x)[0]) is not None for x in texts):
            opcode = re.sub(r"\.param(::func)?", ".local", opcode)
        try:
            operands = [self._operand(each, opcode, scope) for each in texts]
        except KeyError:  # Such as a special register that is not modelled. It matters only if it runs.
            opcode, operands = "unknown", []
        name, *modifiers = opcode.split(".")
        negated = int(bool(found["negated"]))
        return f"{statement.line} {guard} {negated} {name} {_counted(modifiers)} {_counted(operands)}"

    def _place_call(self, call: re.Match[str], line: int, scope: _Scope) -> None:
        actuals = re.findall(r"[\w$]+", f"{call['results'] or ''} {call['arguments'] or ''}")
        if callee := self.functions.get(call["name"]):
            inside = _Scope(local_top=scope.local_top)
            for formal, actual in zip(callee.results + callee.parameters, actuals, strict=True):
                address = scope.local_address(actual)
                assert address is not None, call[0]
                inside.local_addresses[formal.name] = address
            self.place(callee, inside)
        else:  # The driver's functions, such as __assertfail, are instructions to the core.
            self.placed.append((Statement(line, f"{call['name']} {', '.join(actuals)}"), scope))

    def _declare(self, text: str, scope: _Scope) -> None:
        if found := re.match(r"\.reg\s*\.(\w+)\s+(.*)", text):
            for name in found[2].split(","):
                scope.is_wide[re.sub(r"<\d+>", "<>", name.strip())] = found[1].endswith("64")
        else:
            addresses, scope.local_top = layout(variables("local|param", text), scope.local_top)
            scope.local_addresses |= addresses
            self.local_bytes = max(self.local_bytes, scope.local_top + -scope.local_top % 16)

    def _operand(self, text: str, opcode: str, scope: _Scope) -> str:
        """A value, which is a number, an address's offset or a label's position, and then the registers."""
        for each in scope.outwards():
            if text in each.labels:
                return f"{each.labels[text]} 0"
        registers = (self._register(word, opcode, scope) for word in _words(text))
        value = _number(text.strip("[]").partition("+")[2].strip() or text, opcode) or 0
        return f"{value} {_counted([f'{slot} {int(wide)}' for slot, wide in registers])}"

    def _register(self, word: str, opcode: str, scope: _Scope) -> Register:
        for each in scope.outwards():
            if word in each.registers:
                return each.registers[word]
            wide = each.is_wide.get(word, each.is_wide.get(word.rstrip("0123456789") + "<>"))
            if wide is not None:
                return each.registers.setdefault(word, self._allocate(wide))
        if word in _SPECIAL:
            return _SPECIAL.index(word), False
        if word == "_":
            return self.sink
        value = _number(word, opcode)
        if value is None:
            local = scope.local_address(word)
            value = self.symbols[word] if local is None else local
        if value not in self.numbers:
            self.numbers[value] = self._allocate(wide=True)[0]
        return self.numbers[value], True

    def _allocate(self, wide: bool) -> Register:
        first, self.slots = self.slots, self.slots + 1 + wide
        return first, wide


def _words(operand: str) -> list[str]:
    """The registers, names and numbers of an operand, without an address's offset."""
    return re.findall(r"[^\s,{}|]+", operand.strip("[]").partition("+")[0])


def _number(word: str, opcode: str) -> int | None:
    """The bits of a literal."""
    if word.startswith("%"):
        return None
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", word):
        return int(word[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", word):
        return int(word.removesuffix("U"), 0) % 2**64
    if re.fullmatch(r"-?\d+\.\d*", word):
        return int.from_bytes(struct.pack("<d" if opcode.endswith("64") else "<f", float(word)), "little")
    return None


def _counted(items: list[str]) -> str:
    return " ".join([str(len(items)), *items])
