"""Reads the text of an optimised XLA program."""

import dataclasses
import re

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|condition|calls|\w+_computations?)=\{?((?:%[\w.-]+(?:, )?)+)")
# These move no bytes.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_CONTROL = {"while", "conditional", "call"}


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list  # (dtype, shape) of each array
    operands: list
    called: list  # computations, each a list of instructions whose last is the root
    text: str

    @property
    def updates_in_place(self):
        """Where an update cannot be in place, XLA puts a copy before it."""
        if self.opcode == "fusion":
            return self.called[0][-1].updates_in_place
        if self.opcode in ("bitcast", "tuple"):
            return all(operand.updates_in_place for operand in self.operands)
        return self.opcode in ("scatter", "dynamic-update-slice")

    @property
    def new_results(self):
        """The results that are not an operand, changed in place."""
        aliased = map(int, re.findall(r"\{(\d+)\}: \(\d+, \{\}\)", self.text))
        kept = set(range(len(self.results))) - set(aliased)
        return [] if self.updates_in_place else [self.results[i] for i in sorted(kept)]

    @property
    def whole_operands(self):
        """Its operands but for those of which it only looks up a part."""
        if self.opcode != "fusion":
            return self.operands
        body = self.called[0]
        used = {x for i in body if i.opcode not in ("gather", "dynamic-slice") for x in i.operands}
        numbers = (re.search(r" parameter\((\d+)\)", x.text) for x in used)
        return [self.operands[int(found[1])] for found in numbers if found]

    def __repr__(self):
        return f"{self.name} = {self.results} {self.opcode}({[o.name for o in self.operands]})"


def parse(text):
    """The entry computation."""
    computations, named, current, entry = {}, {}, [], None
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = computations[header[2]] = []
            entry = current if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, kind, opcode, operands, rest = found.groups("")
            called = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(rest[:2000])))
            named[name] = Instruction(
                name,
                opcode,
                [(t, tuple(map(int, filter(None, s.split(","))))) for t, s in _ARRAY.findall(kind)],
                [named[operand] for operand in re.findall(r"%([\w.-]+)", operands)],
                [computations[computation] for computation in called],
                line,
            )
            current.append(named[name])
    return entry


def walk(computation):
    """Its instructions and those of the loops and branches in it, but not those inside fusions."""
    for instruction in computation:
        yield instruction
        for inner in instruction.called if instruction.opcode in _CONTROL else ():
            yield from walk(inner)


def control_flow(computation):
    return [i for i in walk(computation) if i.opcode in ("while", "conditional")]


def kernels(computation):
    return [i for i in walk(computation) if i.opcode not in _FREE | _CONTROL]
