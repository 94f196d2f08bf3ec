"""Assembles and installs a seccomp filter. `syscall_policy.py` says what goes into it."""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Iterable, Mapping

from . import kernel
from .syscall_numbers import AUDIT_ARCH, NUMBERS

Instructions = list[bytes]

_LOAD, _AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_IF_AT_LEAST = 0x35
_NUMBER_AT, _ARCH_AT, _ADDRESS_AT, _ARGUMENTS_AT = 0, 4, 8, 16
_SET_MODE_FILTER = 1
_SPEC_ALLOW = 4  # or older kernels switch on speculation defences that halve the speed of Python
NEW_LISTENER = 8
_WAIT_KILLABLE = 32


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value & 0xFFFFFFFF)


ALLOW: Instructions = [_instruction(_RETURN, 0x7FFF0000)]
ASK_BROKER: Instructions = [_instruction(_RETURN, 0x7FC00000)]


def fail(number: int) -> Instructions:
    """Return instructions that fail the call with an errno, which Python raises as OSError."""
    return [_instruction(_RETURN, 0x00050000 | number)]


DO_NOTHING = fail(0)


def _load(argument: int) -> bytes:
    """Return the instruction that loads an argument of the call."""
    # The low half alone: the kernel reads each argument that is tested here as 32 bits.
    return _instruction(_LOAD, _ARGUMENTS_AT + 8 * argument)


def if_among(
    argument: int,
    values: Iterable[int],
    then: Instructions,
    otherwise: Instructions,
    mask: int = -1,
) -> Instructions:
    """Return instructions that branch on whether an argument, masked, is one of `values`."""
    wanted = list(values)
    tests = [
        _instruction(_IF_EQUAL, value, len(wanted) - 1 - index + len(otherwise))
        for index, value in enumerate(wanted)
    ]
    return [_load(argument), _instruction(_AND, mask), *tests, *otherwise, *then]


def if_any_bit(
    argument: int, bits: int, then: Instructions, otherwise: Instructions
) -> Instructions:
    """Return instructions that branch on whether an argument has any of `bits` set."""
    return [_load(argument), _instruction(_IF_ANY_BIT, bits, len(otherwise)), *otherwise, *then]


def if_called_from(code: range, then: Instructions, otherwise: Instructions) -> Instructions:
    """Return instructions that branch on whether the calling instruction lies within `code`."""
    return [
        _instruction(_LOAD, _ADDRESS_AT + 4),
        _instruction(_IF_EQUAL, code.start >> 32, 0, 3 + len(then)),
        _instruction(_LOAD, _ADDRESS_AT),
        _instruction(_IF_AT_LEAST, code.start, 0, 1 + len(then)),
        _instruction(_IF_AT_LEAST, code.stop, len(then)),
        *then,
        *otherwise,
    ]


def assemble(rules: Mapping[str, Instructions], otherwise: Instructions | None = None) -> bytes:
    """Return the BPF filter for `rules`. By default any other call fails with ENOSYS."""
    unknown = fail(errno.ENOSYS)
    program = [_instruction(_LOAD, _ARCH_AT), _instruction(_IF_EQUAL, AUDIT_ARCH, 1), *unknown]
    program.append(_instruction(_LOAD, _NUMBER_AT))
    for name, rule in rules.items():
        if name in NUMBERS:
            program += [_instruction(_IF_EQUAL, NUMBERS[name], 0, len(rule)), *rule]
    return b"".join(program + (otherwise or unknown))


def install(rules: Mapping[str, Instructions]) -> int | None:
    """Filter this process and all its descendants for good.

    Returns the broker's descriptor, or None if no rule asks the broker.
    """
    code = assemble(rules)
    buffer = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    if not any(ASK_BROKER[0] in rule for rule in rules.values()):
        kernel.call("seccomp", _SET_MODE_FILTER, _SPEC_ALLOW, header, on="filter")
        return None
    flags = NEW_LISTENER | _SPEC_ALLOW
    try:
        # From Linux 5.19 a signal need not interrupt a call that the broker has begun.
        return kernel.call("seccomp", _SET_MODE_FILTER, flags | _WAIT_KILLABLE, header)
    except kernel.JailError:
        return kernel.call("seccomp", _SET_MODE_FILTER, flags, header, on="filter with a listener")
