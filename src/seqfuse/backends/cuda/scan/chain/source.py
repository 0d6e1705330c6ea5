"""Printing a chain's two headers: its sizes, and its step."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seqfuse.backends.common import sources
from seqfuse.backends.cuda.scan.chain.layout import Chain
from seqfuse.backends.cuda.scan.chain.placement import Array
from seqfuse.backends.cuda.scan.chain.rows import RowProgram
from seqfuse.backends.cuda.scan.chain.sequence import TYPES, Port
from seqfuse.backends.cuda.scan.chain.statements import LOOK_AHEAD, Statement
from seqfuse.backends.cuda.scan.chain.views import View
from seqfuse.runtime.nvrtc import Source


def fields(record: object, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}


def _constants(type: str, **numbers: int) -> str:
    return f"constexpr {type} " + ", ".join(f"{name.upper()} = {int(value)}" for name, value in numbers.items()) + ";"


def _sizes(chain: Chain) -> Iterator[str]:
    rows, sequence = chain.rows, chain.rows.sequence
    yield from ("#pragma once", '#include "numbers.cuh"')
    yield f'#define CHANNELS "{"chain_in_cluster.cuh" if chain.is_clustered else "chain_through_l2.cuh"}"'
    yield "#define PRODUCTS " + ", ".join(f"Product{number}" for number in range(len(chain.tilings)))
    yield _constants("u32", batch=sequence.batch, group_blocks=chain.grid[0], row_blocks=chain.row_blocks)
    yield _constants("u32", teams=chain.teams, staged_bytes=rows.reducer.staged_bytes, team_bytes=chain.team_bytes)
    yield _constants("int", threads=chain.threads, team=rows.team, tensors=len(sequence.ports))
    yield _constants("bool", until=sequence.going_on is not None)
    products = zip(chain.tilings, chain.weights, chain.in_place, chain.fragment_offsets)
    for number, (tiling, weight, in_place, fragments) in enumerate(products):
        packets, letters = chain.channel_of(number)
        tensor = sequence.ports.index(sequence.constants[weight.base.index])
        yield f"struct Product{number} {{"
        for type, numbers in (
            ("int", fields(tiling.product, "heads rows depth width parts packets letters")),
            ("int", fields(tiling, "slices across splits chunks strips turns early in_shared")),
            ("u32", fields(tiling, "first_block blocks kept_at")),
            ("u64", {"packets_at": packets, "letters_at": letters, "fragments_at": fragments}),
            ("int", {"in_place": in_place, "tensor": tensor}),
            ("u64", {"offset": weight.offset, "head_stride": weight.strides[0], "width_stride": weight.strides[2]}),
        ):
            yield "  static " + _constants(type, **numbers)
        yield "};"


def _pointer(port: Port, number: int, is_result: bool) -> str:
    type = "const " * (not is_result) + TYPES[port.whole.dtype]
    first = f"tensor<{type}>(args, {number})" + f" + sequence * {port.period}" * bool(port.period)
    if port.is_timed:
        return f"const Steps<{type}, {port.whole.size}> {port.name}{{{first}}};"
    return f"{type}* {port.name} = {first};"


def _indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def _stage_weights(rows: RowProgram, pointers: dict[str, str]) -> Iterator[str]:
    ports = {staged: rows.sequence.constants[staged.source.base.index] for staged in rows.reducer.staged.values()}
    yield from dict.fromkeys(pointers[port.name] for port in ports.values())
    for (_, offset, source, target), port in ports.items():
        yield f"for (u32 i = threadIdx.x; i < {source.size}; i += THREADS)"
        yield f"  in_block<float>({offset})[{target.position('i')}] = get({port.name} + ({source.position('i')}));"


def _settled(statements: Sequence[Statement], later: Sequence[Statement], prefix: str = "") -> Iterator[str]:
    """Without this, the compiler would put off what is meant to fill a wait."""
    read = {other for statement in later for other in statement.needs}
    for statement in statements:
        own = statement.variable
        if statement in read and own and own.type == "float" and own.size > 1 and not statement.is_load:
            yield f"settle({prefix}{own.name});"


def _step(chain: Chain) -> Iterator[str]:
    rows, schedule = chain.rows, chain.schedule

    def lines(statements: Sequence[Statement]) -> Iterator[str]:
        ahead = ["if (step + 1 < steps) look_ahead(time(step + 1));"] * bool(schedule.ahead)
        for statement in statements:
            yield from ahead if statement is LOOK_AHEAD else [statement.text]

    yield "const u32 t = time(step);"
    for own in filter(None, (statement.variable for statement in schedule.handed_over)):
        yield f"{own.declared()}; assign({own.name}, ahead_{own.name});"
    for number, phase in enumerate(schedule.phases):
        yield from ("", *lines(phase.urgent))
        if later := schedule.phases[number + 1 :]:
            yield from ("// While the other blocks multiply.", *lines(phase.meanwhile))
            yield from _settled(phase.meanwhile, later[0].urgent)
    yield from (f"assign(carry{k}, next{k});" for k in range(len(rows.carries)))
    if rows.going_on:
        yield "if (all_done(args, sequence, step, going_on)) break;"
        yield "if (step + 1 == steps && sequence == 0 && member() == 0) *args.ran = 0;"


def _run_sequence(chain: Chain, pointers: dict[str, str]) -> Iterator[str]:
    rows, schedule, sequence = chain.rows, chain.schedule, chain.rows.sequence
    yield "const u32 steps = args.steps;"
    yield f"const auto time = [&](u32 step) {{ return {'steps - 1 - ' * sequence.reverse}step; }};"
    yield from pointers.values()
    yield from (f"const float* {own.name} = in_block<float>({own.offset});" for own in rows.reducer.staged.values())
    yield from (f"{own.type}* {own.name} = in_team<{own.type}>({own.offset});" for own in rows.shared)
    yield from ("", *(statement.text for statement in (*rows.carries, *schedule.once)))
    if schedule.ahead:
        handed = list(filter(None, (statement.variable for statement in schedule.handed_over)))
        yield from ("", "// What the start of a step needs of its inputs alone.")
        yield from (f"{own.declared('ahead_')};" for own in handed)
        yield "const auto look_ahead = [&](u32 t) {"
        yield from _indented(statement.text for statement in schedule.ahead)
        yield from _indented(f"assign(ahead_{own.name}, {own.name});" for own in handed)
        yield from _indented(_settled(schedule.ahead, schedule.step, "ahead_"))
        yield from ("};", "look_ahead(time(0));")
    yield from ("", "#pragma unroll 1", "for (u32 step = 0; step < steps; ++step) {", *_indented(_step(chain)), "}")
    for k, port in enumerate(sequence.final):
        yield rows.storing(f"carry{k}" + "[j]" * (port.own.size > 1), View.whole(port.own), Array.of(port))


def source(chain: Chain) -> Source:
    sequence = chain.rows.sequence
    results = (*sequence.final, *sequence.outputs)
    pointers = {port.name: _pointer(port, number, port in results) for number, port in enumerate(sequence.ports)}
    functions = {
        "stage_weights(const Arguments& args)": _stage_weights(chain.rows, pointers),
        "run_sequence(const Arguments& args, u32 sequence)": _run_sequence(chain, pointers),
    }
    step = ['#include "chain_products.cuh"']
    for signature, body in functions.items():
        step += ["", f"INLINE void {signature} {{", *_indented(body), "}"]
    return sources.source("chain", {"chain_sizes.cuh": "\n".join(_sizes(chain)), "chain_step.cuh": "\n".join(step)})
