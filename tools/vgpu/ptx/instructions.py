"""Translate one PTX instruction into calls of the templates in the headers beside this file.

Each rule takes the modifiers that it understands. One left over makes the instruction unknown, so that nothing is
run with part of its meaning ignored.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import VgpuError
from .parser import Instruction, split_list
from .scope import Scope

_TYPE = re.compile(r"[bus](8|16|32|64)|f32|f64|b?f16(x2)?|pred")
_ROUNDING = ("rn", "rz", "rm", "rp")
_FLOAT = (*_ROUNDING, "ftz", "sat")
_APPROXIMATE = ("approx", "ftz")
_ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
_SCOPES = {"cta": "kBlock", "gpu": "kGpu", "gl": "kGpu", "sys": "kSystem"}
_CACHE_HINT = re.compile(r"nc|weak|ca|cg|cs|cv|lu|wb|wt|L1::\w+|L2::(\d+B|evict_\w+)")
# Sets of the outcomes of compare(): less 1, equal 2, greater 4, unordered 8.
_ORDERED = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
_RELATIONS = _ORDERED | {f"{name}u": mask | 8 for name, mask in _ORDERED.items()}
_RELATIONS |= {"num": 7, "nan": 8, "lo": 1, "ls": 3, "hi": 4, "hs": 6}
_BOOLEAN = {"and": "&", "or": "|", "xor": "^"}

# Instructions of the form `d = op_NAME<type, flags>(a, ...)`, with the modifiers that become flags.
_PLAIN: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("add", "sub"), _FLOAT),
    **dict.fromkeys(("mul", "mad"), (*_FLOAT, "lo", "hi", "wide")),
    **dict.fromkeys(("min", "max"), ("ftz", "NaN")),
    **dict.fromkeys(("neg", "abs"), ("ftz",)),
    **dict.fromkeys(("rcp", "sqrt"), (*_ROUNDING, *_APPROXIMATE)),
    **dict.fromkeys(("rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), _APPROXIMATE),
    **dict.fromkeys(("rem", "copysign", "selp", "and", "or", "xor", "not", "shl", "shr"), ()),
    **dict.fromkeys(("popc", "clz", "brev", "bfe", "bfi", "prmt", "lop3"), ()),
    "fma": (*_FLOAT, "relu"),
    "div": (*_ROUNDING, *_APPROXIMATE, "full"),
    "bfind": ("shiftamt",),
    "shf": ("l", "r", "wrap", "clamp"),
}


@dataclass
class _Parts:
    """An instruction being taken apart."""

    opcode: str
    types: list[str]
    modifiers: list[str]
    operands: list[str]
    scope: Scope

    def take(self, *choices: str) -> str:
        """Remove and return whichever of these modifiers is present, or ""."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), "")
        if found:
            self.modifiers.remove(found)
        return found

    def flags(self, *choices: str) -> str:
        return " | ".join(["kNone", *(f"k{choice.capitalize()}" for choice in choices if self.take(choice))])

    def sources(self) -> list[str]:
        return [self.scope.value(operand, self.types[-1]) for operand in self.operands[1:]]

    def result(self, expression: str) -> str:
        return self.scope.assign(self.operands[0], expression)


def translate(instruction: Instruction, scope: Scope) -> str:
    types = [modifier for modifier in instruction.modifiers if _TYPE.fullmatch(modifier)]
    others = [modifier for modifier in instruction.modifiers if modifier not in types]
    parts = _Parts(instruction.opcode, types, others, instruction.operands, scope)
    unknown = VgpuError(f"the PTX instruction `{instruction.text}` is not modelled")
    try:
        code = _RULES["addc" if "cc" in others else instruction.opcode](parts)
    except (LookupError, ValueError):  # No rule, or types or operands of a form that the rule does not have.
        raise unknown from None
    if parts.modifiers:
        raise unknown
    return code


def may_pause(instruction: Instruction) -> bool:
    """Whether a thread can wait for another here."""
    return (
        instruction.opcode in ("bar", "barrier", "shfl", "vote", "atom", "red", "nanosleep", "griddepcontrol")
        or any(modifier in _ORDERS for modifier in instruction.modifiers)
        or any(operand.startswith(("%globaltimer", "%clock")) for operand in instruction.operands)
    )


def _width(kind: str) -> int:
    return 32 if kind.endswith("x2") else int(kind.lstrip("busf"))


def _for_each_half(kind: str, sources: list[str], scalar: Callable[[str, str], str]) -> str:
    """Apply `scalar(type, arguments)` once, or to both halves of a packed pair."""
    if not kind.endswith("x2"):
        return scalar(kind, ", ".join(sources))
    low, high = (scalar(kind[:-2], ", ".join(f"{value} >> {shift}" for value in sources)) for shift in (0, 16))
    return f"pack_halves({low}, {high})"


def _plain(parts: _Parts) -> str:
    (kind,), flags = parts.types, parts.flags(*_PLAIN[parts.opcode])
    return parts.result(_for_each_half(kind, parts.sources(), lambda t, xs: f"op_{parts.opcode}<{t}, {flags}>({xs})"))


def _with_carry(parts: _Parts) -> str:
    (kind,), sources = parts.types, parts.sources()
    function = {"add": "add_with_carry", "mad": "add_with_carry", "sub": "subtract_with_borrow"}[parts.opcode[:3]]
    if parts.opcode.startswith("mad"):
        sources[:2] = [f"op_mul<{kind}, {parts.flags('lo', 'hi')}>({sources[0]}, {sources[1]})"]
    incoming = "carry" if parts.opcode.endswith("c") else "0"
    call = parts.result(f"{function}<{kind}>({', '.join(sources)}, bit)")
    return f"u64 bit = {incoming}; {call}" + (" carry = bit;" if parts.take("cc") else "")


def _move(parts: _Parts) -> str:
    (kind,), (target, source) = parts.types, parts.operands
    targets, sources = split_list(target), [parts.scope.value(item, kind) for item in split_list(source)]
    if len(sources) > 1:
        width = _width(kind) // len(sources)
        return parts.result(" | ".join(f"u64(u{width}({item})) << {i * width}" for i, item in enumerate(sources)))
    if len(targets) > 1:
        width = _width(kind) // len(targets)
        pieces = (parts.scope.assign(item, f"u{width}(whole >> {i * width})") for i, item in enumerate(targets))
        return f"u64 whole = {sources[0]}; {' '.join(pieces)}"
    return parts.scope.assign(targets[0], f"{sources[0]} & 1" if kind == "pred" else sources[0])


def _convert(parts: _Parts) -> str:
    target, source = parts.types
    flags = parts.flags(*_FLOAT, "rni", "rzi", "rmi", "rpi", "relu")
    values = [f"convert<{target.removesuffix('x2')}, {source}, {flags}>({value})" for value in parts.sources()]
    return parts.result(f"pack_halves({values[1]}, {values[0]})" if target.endswith("x2") else values[0])


def _convert_address(parts: _Parts) -> str:
    (address,), sign = parts.sources(), "-" if parts.take("to") else "+"
    if parts.take("shared"):
        return parts.result(f"{parts.types[0]}({address}) {sign} u64(thread.shared)")
    parts.take("global", "local", "const", "param")  # These spaces use generic addresses throughout.
    return parts.result(address)


def _comparison(parts: _Parts) -> Callable[[str, str], str]:
    relation, flags = _RELATIONS[parts.take(*_RELATIONS)], parts.flags("ftz")
    return lambda kind, arguments: f"bool(compare<{kind}, {flags}>({arguments}) & {relation})"


def _set_predicate(parts: _Parts) -> str:
    (kind,), (first, second, *third), holds = parts.types, parts.sources(), _comparison(parts)
    outcome = _for_each_half(kind, [first, second], holds)
    combine = f" {_BOOLEAN[parts.take(*_BOOLEAN)]} {third[0]}" if third else ""
    # A second target gets the upper half's outcome for a pair, and otherwise the opposite one.
    values = ("(outcome & 1)", "(outcome >> 16)" if kind.endswith("x2") else "!outcome")
    targets = zip(parts.operands[0].split("|"), values, strict=False)
    return f"u64 outcome = {outcome}; " + " ".join(parts.scope.assign(name, value + combine) for name, value in targets)


def _set(parts: _Parts) -> str:
    (target, kind), holds = parts.types, _comparison(parts)
    true = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(target.removesuffix("x2"), 0xFFFFFFFF)
    return parts.result(_for_each_half(kind, parts.sources(), lambda t, xs: f"({holds(t, xs)} ? {true}ul : 0)"))


def _address(parts: _Parts, operand: str) -> tuple[str, str]:
    """The space that an address operand is in, which is "" for a parameter that needs no check, and the address."""
    space = parts.take("global", "const", "shared", "shared::cta", "local", "param")
    parts.modifiers[:] = [modifier for modifier in parts.modifiers if not _CACHE_HINT.fullmatch(modifier)]
    address = parts.scope.value(operand[1:-1])
    if space == "param" and parts.scope.is_variable(operand[1:-1].partition("+")[0]):
        return "", address
    if space.startswith("shared"):
        return "shared", f"u32({address})"
    return "global" if space in ("global", "const") else "generic", address


def _ordering(parts: _Parts, order: str) -> str:
    scope = _SCOPES[parts.take(*_SCOPES) or ("sys" if order == "volatile" else "gpu")]
    acquires, releases = (int(order in (half, "acq_rel")) for half in ("acquire", "release"))
    return f"Ordering{{Scope::{scope}, {acquires}, {releases}}}"


def _strong(parts: _Parts, operand: str, access: str, order: str) -> str:
    """The arguments that every strong access begins with."""
    (space, address), size = _address(parts, operand), _width(parts.types[0]) // 8
    return f"Space::k{space.capitalize()}, {address}, {size}, Access::kStrong{access}, {_ordering(parts, order)}"


def _load_or_store(parts: _Parts) -> str:
    (kind,), order, loads = parts.types, parts.take(*_ORDERS), parts.opcode != "st"
    values, operand = parts.operands if loads else parts.operands[::-1]
    items, size, access = split_list(values), _width(kind) // 8, "Read" if loads else "Write"
    element = f"{'s' if kind[0] == 's' else 'u'}{size * 8}"
    if order and len(items) == 1:
        arguments = _strong(parts, operand, access, order)
        if loads:
            return parts.scope.assign(items[0], f"{element}(thread.strong({arguments}, nullptr))")
        return f"modify(thread, {arguments}, [=](u64) {{ return {parts.scope.value(items[0], kind)}; }});"
    if order == "relaxed" and (len(items), size) == (2, 8) and parts.take("v2") and parts.take("sys"):
        space, address = _address(parts, operand)
        if space != "global":
            raise ValueError(space)
        if loads:
            words = " ".join(parts.scope.assign(item, f"words[{index}]") for index, item in enumerate(items))
            return f"u64 words[2]; thread.load_words({address}, words); {words}"
        return f"thread.store_words({address}, {', '.join(parts.scope.value(item, kind) for item in items)});"
    # A volatile vector is not atomic, so it is checked as data, which a flag has to order.
    if order not in ("", "volatile"):
        raise ValueError(order)
    parts.take(f"v{len(items)}")
    space, address = _address(parts, operand)
    located = f"thread.locate_{space}({address}, {size * len(items)}, Access::k{access})"
    code = ["thread.breathe();"] if order and loads else []
    code.append(f"char *at = {located if space else f'(char *){address}'};")
    for index, item in enumerate(items):
        if loads:
            code.append(parts.scope.assign(item, f"load<{element}>(at + {index * size})"))
        else:
            code.append(f"store<{element}>(at + {index * size}, {parts.scope.value(item, kind)});")
    return " ".join(code)


def _atomic(parts: _Parts) -> str:
    (kind,), order = parts.types, parts.take(*_ORDERS)
    target, address, *operands = parts.operands if parts.opcode == "atom" else ["_", *parts.operands]
    value, *replacement = (parts.scope.value(operand, kind) for operand in operands)
    # Only in global memory does the hardware's float32 addition flush subnormals.
    flags = "kFtz" if kind == "f32" and "shared" not in parts.modifiers else "kNone"
    parts.take("noftz")
    match operation := parts.take("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"):
        case "cas":
            updated = f"old == {kind}({value}) ? {replacement[0]} : old"
        case "exch":
            updated = value
        case "":
            raise ValueError(operation)
        case _:
            updated = _for_each_half(kind, ["old", value], lambda t, xs: f"op_{operation}<{t}, {flags}>({xs})")
    arguments = _strong(parts, address, "Update", order)
    return parts.scope.assign(target, f"modify(thread, {arguments}, [=](u64 old) {{ return {updated}; }})")


def _fence(parts: _Parts) -> str:
    order = parts.take("sc", "acq_rel", "acquire", "release")
    return f"thread.fence({_ordering(parts, order if order in ('acquire', 'release') else 'acq_rel')});"


def _barrier(parts: _Parts) -> str:
    parts.take("cta")
    parts.take("aligned")
    if parts.take("red"):
        _target, _barrier_id, predicate = parts.operands
        vote = parts.scope.value(predicate)
        counts = {"popc": f"thread.barrier({vote})", "or": f"thread.barrier({vote}) != 0"}
        return parts.result((counts | {"and": f"thread.barrier(!{vote}) == 0"})[parts.take("popc", "or", "and")])
    (operand,) = parts.operands
    parts.take("sync")
    return f"thread.exchange({parts.scope.value(operand)}, 0);" if parts.take("warp") else "thread.barrier(false);"


def _shuffle(parts: _Parts) -> str:
    parts.take("sync")
    value, _, in_range = parts.operands[0].partition("|")
    call = f"shuffle<{parts.flags('up', 'down', 'bfly', 'idx')}>(thread, {', '.join(parts.sources())}, valid)"
    return f"bool valid; {parts.scope.assign(value, call)} {parts.scope.assign(in_range or '_', 'valid')}"


def _vote(parts: _Parts) -> str:
    parts.take("sync")
    predicate, members = parts.sources()
    ayes, noes = f"ballot(thread, {predicate}, {members})", f"ballot(thread, !{predicate}, {members})"
    outcomes = {"ballot": ayes, "any": f"{ayes} != 0", "all": f"{noes} == 0"}
    return parts.result(outcomes[parts.take(*outcomes)])


def _control(parts: _Parts) -> str:
    parts.take("uni")
    if parts.opcode == "bra":
        return f"goto {parts.scope.label(parts.operands[0])};"
    statements = {"ret": "return;", "exit": "thread.exit();", "nanosleep": "thread.sleep();"}
    return statements.get(parts.opcode, 'thread.trap("a trap");')


def _grid_dependency(parts: _Parts) -> str:
    statements = {"wait": "thread.await_prerequisite();", "launch_dependents": "thread.launch_dependents();"}
    return statements[parts.take(*statements)]


_RULES: dict[str, Callable[[_Parts], str]] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("addc", "subc", "madc"), _with_carry),
    **dict.fromkeys(("ld", "ldu", "st"), _load_or_store),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("fence", "membar"), _fence),
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("bra", "ret", "exit", "trap", "nanosleep"), _control),
    "mov": _move,
    "cvt": _convert,
    "cvta": _convert_address,
    "setp": _set_predicate,
    "set": _set,
    "shfl": _shuffle,
    "vote": _vote,
    "griddepcontrol": _grid_dependency,
}
