"""Lay out a PTX module's variables, and write its functions and its table of kernels as C++."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..errors import VgpuError
from . import instructions
from .parser import Block, Function, Instruction, Label, Module, Registers, Variable, split_list
from .scope import Frame, Scope, literal_bits

_MAX_LOCAL_BYTES = 64 << 10  # A paused thread's arrays must fit on its fiber's stack.


@dataclass
class _Layout:
    """Variables packed one after another."""

    offsets: dict[str, int] = field(default_factory=dict)
    size: int = 0

    def add(self, variable: Variable) -> int:
        offset = self.offsets[variable.name] = -(-self.size // variable.alignment) * variable.alignment
        self.size = offset + variable.size
        return offset


def translate(module: Module) -> str:
    functions = {function.name: function for function in module.functions}
    # CuPy's headers declare hundreds of variables that no instruction names.
    mentioned = {name for function in module.functions for name in _mentions(function)}
    variables = [variable for variable in module.variables if variable.name in mentioned]
    image, addresses = _lay_out_globals([variable for variable in variables if variable.space != "shared"])

    lines = ['#include "memory.h"', '#include "arithmetic.h"', '#include "bits.h"', "namespace vgpu::ptx {"]
    # The count for each kernel, in their order, is linked in later.
    lines.append('extern "C" const u32 vgpu_registers[];')
    table = []
    # Shared memory is laid out for each kernel, so each gets its own copy of the functions that it calls.
    for number, kernel in enumerate(function for function in module.functions if function.is_kernel):
        called = _reachable(kernel, functions)
        shared = _lay_out_shared(called, variables)
        symbols = addresses | {name: f"{offset}ul" for name, offset in shared.offsets.items()}
        lines += [f"namespace kernel{number} {{", *(f"{_signature(function)};" for function in called)]
        lines += [_define(function, symbols) for function in called]
        lines += [_parameter_table(kernel), "}"]
        pauses = any(instructions.may_pause(item) for function in called for item in _instructions(function))
        table.append(
            f'{{"{kernel.name}", kernel{number}::f_{kernel.name}, kernel{number}::parameters, '
            f"{len(kernel.parameters)}, {shared.size}, {kernel.max_threads}, {str(pauses).lower()}, "
            f"vgpu_registers[{number}]}},"
        )
    lines += [
        f"static const KernelCode kernels[] = {{{''.join(table)} {{}}}};",
        f"static const u8 image[] = {{{','.join(map(str, [*image, 0]))}}};",
        f'extern "C" const ModuleCode vgpu_module = {{kernels, {len(table)}, image, {len(image)}}};',
        "}",
    ]
    return "\n".join(lines)


def _walk(block: Block) -> Iterator[object]:
    for statement in block.statements:
        yield from _walk(statement) if isinstance(statement, Block) else [statement]


def _instructions(function: Function) -> Iterator[Instruction]:
    return (item for item in _walk(function.body) if isinstance(item, Instruction))


def _mentions(function: Function) -> set[str]:
    return set(re.findall(r"[\w$%]+", " ".join(item.text for item in _instructions(function))))


def _reachable(kernel: Function, functions: dict[str, Function]) -> list[Function]:
    found = [kernel]
    for function in found:
        names = (_mentions(function) & functions.keys()) - {known.name for known in found}
        found += [functions[name] for name in sorted(names)]
    return found


def _lay_out_globals(variables: list[Variable]) -> tuple[bytes, dict[str, str]]:
    """The initial content of the module's device memory, and each variable's address in it."""
    layout, image = _Layout(), b""
    for variable in variables:
        image = image.ljust(layout.add(variable), b"\0")
        for item in variable.initial:
            if (bits := literal_bits(item)) is None:
                raise VgpuError(f"the initial value {item} of {variable.name} is not modelled")
            image += bits.to_bytes(8, "little")[: variable.element_size]
    addresses = {name: f"(thread.globals + {offset})" for name, offset in layout.offsets.items()}
    return image.ljust(layout.size, b"\0"), addresses


def _lay_out_shared(functions: list[Function], module_variables: list[Variable]) -> _Layout:
    mentioned = set().union(*map(_mentions, functions))
    variables = [variable for variable in module_variables if variable.name in mentioned]
    variables += [item for function in functions for item in _walk(function.body) if isinstance(item, Variable)]
    layout = _Layout()
    # Arrays without a size go last: they all name the dynamic shared memory that follows the rest.
    for variable in sorted(variables, key=lambda variable: (variable.size == 0, -variable.alignment)):
        if variable.space == "shared":
            layout.add(variable)
    return layout


def _parameter_table(kernel: Function) -> str:
    layout = _Layout()
    rows = "".join(f"{{{layout.add(parameter)}, {parameter.size}}}, " for parameter in kernel.parameters)
    return f"static const Parameter parameters[] = {{{rows}{{}}}};"


def _signature(function: Function) -> str:
    count = 0 if function.is_kernel else len(function.results + function.parameters)
    return f"static void f_{function.name}(Thread &thread{''.join(f', u64 argument{i}' for i in range(count))})"


def _define(function: Function, symbols: dict[str, str]) -> str:
    scope, layout = Scope(Frame(), addresses=dict(symbols)), _Layout()
    for index, parameter in enumerate(function.results + function.parameters):
        in_launch = f"u64(thread.parameters + {layout.add(parameter)})"
        scope.addresses[parameter.name] = in_launch if function.is_kernel else f"argument{index}"
    body = list(_translate_block(function.body, scope.nested()))
    # Everything is declared first, because C++ lets no goto pass an initialisation.
    registers = f"u64 {', '.join(f'{name} = 0' for name in ['carry', *sorted(scope.frame.registers)])};"
    return "\n".join([_signature(function), "{", registers, *scope.frame.arrays, *body, "}"])


def _translate_block(block: Block, scope: Scope) -> Iterator[str]:
    scope.labels = {statement.name for statement in block.statements if isinstance(statement, Label)}
    for statement in block.statements:
        match statement:
            case Block():
                yield from _translate_block(statement, scope.nested())
            case Registers(names):
                scope.registers.update(names)
            case Label(name):
                yield f"{scope.label(name)}:;"
            case Variable(space="local" | "param"):
                _declare_array(statement, scope)
            case Instruction(opcode="call"):
                yield _guarded(statement, scope, _call(statement, scope))
            case Instruction():
                yield _guarded(statement, scope, instructions.translate(statement, scope))


def _declare_array(variable: Variable, scope: Scope) -> None:
    if variable.size > _MAX_LOCAL_BYTES:
        raise VgpuError(f"{variable.size} bytes of local memory are not modelled")
    name = scope.identifier(variable.name)
    scope.frame.arrays.append(f"alignas({variable.alignment}) char {name}[{variable.size}];")
    scope.addresses[variable.name] = f"u64({name})"


def _guarded(instruction: Instruction, scope: Scope, code: str) -> str:
    return f"if ({scope.value(instruction.guard)}) {{ {code} }}" if instruction.guard else f"{{ {code} }}"


def _call(instruction: Instruction, scope: Scope) -> str:
    callee, *others = (operand for operand in instruction.operands if not operand.startswith("("))
    if callee == "__assertfail":
        return 'thread.trap("a failed assertion");'
    if callee in ("vprintf", "malloc", "free"):
        # Programs keep these on paths that seldom run, so the module is not refused.
        return f'thread.trap("a call of {callee}, which is not modelled");'
    if others:
        raise VgpuError(f"the PTX instruction `{instruction.text}` is not modelled")
    passed = [name for operand in instruction.operands if operand != callee for name in split_list(operand)]
    return f"f_{callee}({', '.join(['thread', *map(scope.name, passed)])});"
