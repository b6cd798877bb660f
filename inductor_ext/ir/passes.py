"""Passes from block to block. Builders repeat themselves freely, and these clean up."""

from dataclasses import replace

from inductor_ext.ir.program import Block, Op, Value


def hoist_invariants(block: Block) -> Block:
    """Move pure ops that do not depend on a loop in front of it.

    loop k: p = in0 + m * 64; q = p + k; ...  ->  p = in0 + m * 64; loop k: q = p + k; ...
    """
    ops: list[Op] = []
    for op in block.ops:
        if op.opcode == "loop" and op.body:
            body = hoist_invariants(op.body)
            varying, kept = set(body.arguments), []
            for inner in body.ops:
                if inner.is_pure and varying.isdisjoint(inner.operands):
                    ops.append(inner)
                else:
                    kept.append(inner)
                    varying.update(inner.results)
            op = replace(op, body=replace(body, ops=tuple(kept)))
        elif op.body:
            op = replace(op, body=hoist_invariants(op.body))
        ops.append(op)
    return replace(block, ops=tuple(ops))


def merge_duplicates(block: Block) -> Block:
    """Compute equal pure ops once.

    a = m < 100; b = m < 100; store(p, x, b)  ->  a = m < 100; store(p, x, a)
    """
    return _merge(block, {}, {})


def _merge(block: Block, seen: dict[object, Op], merged: dict[Value, Value]) -> Block:
    ops = []
    # A loop's starting values stay its own, so that each can become one variable of the kernel.
    carried = {initial for op in block.ops for initial, *_ in op.carried}
    for op in block.ops:
        op = replace(op, operands=tuple(merged.get(value, value) for value in op.operands))
        if op.body:
            op = replace(op, body=_merge(op.body, dict(seen) if op.opcode == "loop" else {}, merged))
        key = op.opcode, op.operands, op.attribute, tuple(result.type for result in op.results)
        if op.is_pure and op.results[0] not in carried and (first := seen.setdefault(key, op)) is not op:
            merged.update(zip(op.results, first.results, strict=True))
        else:
            ops.append(op)
    return replace(block, ops=tuple(ops), yields=tuple(merged.get(value, value) for value in block.yields))


def remove_dead(block: Block) -> Block:
    """Drop ops whose results reach no store.

    a = load(p); b = load(q); store(r, b)  ->  b = load(q); store(r, b)
    """
    live, ops = set(block.yields), []
    for op in reversed(block.ops):
        if op.is_lasting or not live.isdisjoint(op.results):
            if op.body:
                op = replace(op, body=remove_dead(op.body))
            live.update(op.uses)
            ops.append(op)
    return replace(block, ops=tuple(reversed(ops)))
