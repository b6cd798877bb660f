from dataclasses import replace
from textwrap import dedent

import pytest

from inductor_ext.emit.gluon import GluonWriter
from inductor_ext.ir import verifier
from inductor_ext.ir.builder import Builder
from inductor_ext.ir.opcodes import LASTING, OPCODES, ORDERED
from inductor_ext.ir.passes import hoist_invariants, merge_duplicates, remove_dead
from inductor_ext.ir.printer import print_block
from inductor_ext.ir.program import InvalidProgram, Type
from inductor_ext.ir.verifier import verify
from inductor_ext.region.dtypes import FLOAT32, INT32


def start():
    builder = Builder(INT32)
    return builder, builder.argument("p", Type(FLOAT32, pointer=True)), builder.lanes("i", 4, 1)


def assert_prints(block, text):
    verify(block)
    assert print_block(block) == dedent(text).strip()


def test_invariants_leave_a_loop_but_loads_stay():
    builder, p, i = start()

    def body(k):
        builder.store(builder.offset("q", p, 2 * i + k), builder.load("x", p, None), None)
        return []

    builder.loop("k", 8, 4, [], body)
    assert_prints(
        hoist_invariants(builder.finish()),
        """
        (p: *float32)
        i: int32[1, 4] = arange()
        k_stop: int32 = constant(8)
        q: *float32[1, 4] = offset(p, i * 2)
        loop(k_stop, step 4)
          (k: int32)
          q_2: *float32[1, 4] = offset(q, k)
          x: float32 = load(p)
          store(q_2, x)
        """,
    )


def test_duplicates_merge_but_loads_across_a_store_do_not():
    builder, p, i = start()
    for _ in range(2):
        q = builder.offset("q", p, i)
        builder.store(q, builder.apply("neg", builder.load("x", q, None), name="y"), None)
    assert_prints(
        merge_duplicates(builder.finish()),
        """
        (p: *float32)
        i: int32[1, 4] = arange()
        q: *float32[1, 4] = offset(p, i)
        x: float32[1, 4] = load(q)
        y: float32[1, 4] = apply(x, neg)
        store(q, y)
        x_2: float32[1, 4] = load(q)
        y_2: float32[1, 4] = apply(x_2, neg)
        store(q, y_2)
        """,
    )


def test_what_reaches_no_store_is_removed():
    builder, p, i = start()
    zero = builder.constant("zero", Type(FLOAT32), "0.0")
    builder.loop("k", 8, 4, [zero], lambda k, x: [builder.load("x", builder.offset("q", p, k), None)])
    builder.load("unused", builder.offset("q", p, i), None)
    builder.store(p, zero, None)
    assert_prints(
        remove_dead(builder.finish()),
        """
        (p: *float32)
        zero: float32 = constant(0.0)
        store(p, zero)
        """,
    )


def test_the_verifier_names_the_op_at_fault():
    builder, p, i = start()
    builder.store(builder.offset("q", p, i), builder.index("j", i + 1), None)
    block = builder.finish()
    with pytest.raises(InvalidProgram, match=r"types do not fit the op: store\(q, j\)"):
        verify(block)
    with pytest.raises(InvalidProgram, match=r"i is not defined at: q"):
        verify(replace(block, ops=block.ops[1:]))


def test_an_op_must_declare_its_effects():
    builder, p, _ = start()
    with pytest.raises(InvalidProgram, match="wait has no row in OPCODES"):
        builder.effect("wait", p)


@pytest.mark.parametrize(("effects", "kept"), [(LASTING, True), (ORDERED, False)])
def test_its_effects_decide_whether_an_op_without_results_is_kept(monkeypatch, effects, kept):
    monkeypatch.setitem(OPCODES, "wait", effects)
    builder, p, _ = start()
    builder.effect("wait", p)
    assert bool(remove_dead(builder.finish()).ops) == kept


def test_every_op_has_a_rule_and_a_spelling():
    assert verifier._RULES.keys() == OPCODES.keys()
    spelled_by_others = {"assert", "partition"}
    assert all(hasattr(GluonWriter, opcode) for opcode in OPCODES.keys() - spelled_by_others)
