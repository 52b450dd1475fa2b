"""Parse PTX text into functions, variables and instructions, without giving them a meaning."""

import math
import re
from dataclasses import dataclass, field

from ..errors import VgpuError


@dataclass
class Variable:
    space: str
    name: str
    element_size: int
    size: int
    alignment: int
    initial: list[str]


@dataclass
class Registers:
    """A declaration of registers. `%r<9>` stands for %r0 to %r8, and is kept as `%r<>`."""

    names: list[str]


@dataclass
class Label:
    name: str


@dataclass
class Instruction:
    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    operands: list[str]


@dataclass
class Block:
    statements: list["Variable | Registers | Label | Instruction | Block"] = field(default_factory=list)


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    max_threads: int
    body: Block


@dataclass
class Module:
    variables: list[Variable] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


_NAME = r"[\w$%]+"
_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:version|target|address_size|file|loc)\s[^\n]*", re.S | re.M)
_FUNCTION = re.compile(
    rf"\s*(?:\.(?:visible|weak|extern)\s+)?\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})"
    r"\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<end>[{;])"
)
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern|common)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<alignment>\d+)\s+)?\.[busf](?P<bits>\d+)\s+(?:\.ptr\s+(?:\.[a-z]+\s+)?\.align\s+\d+\s+)?"
    rf"(?P<name>{_NAME})(?P<extents>(?:\[\d*\])*)(?:\s*=\s*(?P<initial>.*))?",
    re.S,
)
_BODY_ITEM = re.compile(rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME})\s*:(?!:)|(?P<statement>[^;]*);)")
_STATEMENT = re.compile(r"\s*([^;]*);")
_INSTRUCTION = re.compile(rf"(?:@(?P<guard>!?{_NAME})\s+)?(?P<head>[a-z][\w.:]*)\s*(?P<operands>.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+")


def parse(ptx: str) -> Module:
    text, position, module = _IGNORED.sub("", ptx).rstrip(), 0, Module()
    while position < len(text):
        if header := _FUNCTION.match(text, position):
            position = header.end()
            if header["end"] == "{":
                body, position = _parse_block(text, position)
                module.functions.append(_make_function(header, body))
        else:
            statement = _expect(_STATEMENT, text, position)
            position = statement.end()
            if not statement[1].startswith(".pragma"):
                module.variables.append(_parse_variable(statement[1]))
    return module


def split_list(operand: str) -> list[str]:
    """The items of `{a, b}` or `(a, b)`; any other operand is a list of one."""
    return [item.strip() for item in operand.strip("{}()").split(",") if item.strip()]


def _expect(pattern: re.Pattern[str], text: str, position: int = 0) -> re.Match[str]:
    if match := pattern.match(text, position):
        return match
    raise VgpuError(f"cannot parse PTX at {text[position : position + 80].strip()!r}")


def _make_function(header: re.Match[str], body: Block) -> Function:
    results, parameters = (
        [_parse_variable(item) for item in split_list(header[part] or "")] for part in ("results", "parameters")
    )
    bound = re.search(r"\.(?:maxntid|reqntid)([\d,\s]+)", header["directives"])
    max_threads = math.prod(map(int, split_list(bound[1]))) if bound else 1024
    return Function(header["name"], header["kind"] == "entry", results, parameters, max_threads, body)


def _parse_variable(text: str) -> Variable:
    match = _expect(_VARIABLE, text.strip())
    element_size = int(match["bits"]) // 8
    count = math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match["extents"]))
    alignment = int(match["alignment"] or element_size)
    initial = split_list((match["initial"] or "").strip())
    return Variable(match["space"], match["name"], element_size, element_size * count, alignment, initial)


def _parse_block(text: str, position: int) -> tuple[Block, int]:
    """Parse from just after an opening brace to just after its closing one."""
    block = Block()
    while True:
        item = _expect(_BODY_ITEM, text, position)
        position = item.end()
        if item["brace"] == "}":
            return block, position
        if item["brace"]:
            inner, position = _parse_block(text, position)
            block.statements.append(inner)
        elif item["label"]:
            block.statements.append(Label(item["label"]))
        elif item["statement"] and not item["statement"].startswith(".pragma"):
            block.statements.append(_parse_statement(item["statement"]))


def _parse_statement(text: str) -> Variable | Registers | Instruction:
    if declaration := re.fullmatch(r"\.reg\s*\.\w+\s+(.*)", text, re.S):
        return Registers(split_list(re.sub(r"<\d+>", "<>", declaration[1])))
    if text.startswith("."):
        return _parse_variable(text)
    match = _expect(_INSTRUCTION, text)
    opcode, *modifiers = match["head"].split(".")
    operands = _OPERAND.findall(re.sub(r"\s", "", match["operands"]))
    return Instruction(" ".join(text.split()), match["guard"], opcode, modifiers, operands)
