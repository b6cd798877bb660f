"""Each barrier pass, before and after, and the types that keep a phase one bit."""

import subprocess
import sys
from textwrap import dedent

import pytest

from inductor_ext.ir.barriers import BLOCK, insert_barriers, merge_barriers, prune_barriers
from inductor_ext.ir.builder import Builder
from inductor_ext.ir.gluon import explicit
from inductor_ext.ir.gluon.explicit import SLOT, Phase, Ring
from inductor_ext.ir.passes import hoist_invariants, merge_duplicates, remove_dead
from inductor_ext.ir.printer import print_block
from inductor_ext.ir.program import InvalidProgram, Type
from inductor_ext.ir.verifier import verify
from inductor_ext.region.dtypes import FLOAT32, INT32

F32 = Type(FLOAT32)


class Kernel:
    """One value `x`, an output, and buffers of one element."""

    def __init__(self, *buffers):
        self.builder = builder = Builder(INT32)
        self.x, self.slot = builder.argument("x", F32), builder.argument("slot", SLOT)
        self.out = builder.argument("out", Type(FLOAT32, pointer=True))
        self.buffers = [explicit.allocate(builder, name, FLOAT32, (1, 1)) for name in buffers]

    def write(self, buffer):
        self.builder.effect("shared_store", buffer, self.slot, self.x)

    def read(self, buffer):
        self.builder.store(self.out, self.builder.emit("y", F32, "shared_load", buffer, self.slot), None)

    def repeat(self, body):
        self.builder.loop("i", 8, 1, [], lambda i: body(i) or [])


def assert_prints(block, text):
    verify(block)
    lines = print_block(block).splitlines()[1:]
    body = [line for line in lines if "allocate" not in line and "constant" not in line]
    assert "\n".join(body).replace(": shared float32[1, 1]", "") == dedent(text).strip()


def derived(kernel, guards_shared_memory=False):
    merged = merge_barriers(remove_dead(insert_barriers(kernel.builder.finish())))
    return prune_barriers(merged, guards_shared_memory)


def test_barriers_go_on_both_sides_of_a_phase():
    kernel = Kernel("a")
    kernel.write(*kernel.buffers)
    assert_prints(
        insert_barriers(kernel.builder.finish()),
        """
        a.1 = barrier(a, fence)
        a.2 = barrier(a.1, block)
        shared_store(a.2, slot, x)
        a.3 = barrier(a.2, fence)
        a.4 = barrier(a.3, block)
        """,
    )


def test_a_barrier_that_nothing_waits_for_is_dead():
    kernel = Kernel("a")
    kernel.write(*kernel.buffers)
    assert_prints(
        remove_dead(insert_barriers(kernel.builder.finish())),
        """
        a.1 = barrier(a, fence)
        a.2 = barrier(a.1, block)
        shared_store(a.2, slot, x)
        """,
    )


def test_neighbours_merge():
    kernel = Kernel("a", "b")
    [a], [b] = (explicit.barrier(kernel.builder, BLOCK, buffer) for buffer in kernel.buffers)
    [a] = explicit.barrier(kernel.builder, BLOCK, a)
    kernel.write(a)
    kernel.write(b)
    assert_prints(
        merge_barriers(kernel.builder.finish()),
        """
        a_2, b_2 = barrier(a, b, block)
        shared_store(a_2, slot, x)
        shared_store(b_2, slot, x)
        """,
    )


def test_barriers_with_an_access_between_them_stay_apart():
    kernel = Kernel("a")
    [a] = explicit.barrier(kernel.builder, BLOCK, *kernel.buffers)
    kernel.write(a)
    kernel.read(*explicit.barrier(kernel.builder, BLOCK, a))
    block = kernel.builder.finish()
    assert merge_barriers(block) == block


def test_one_barrier_serves_two_buffers():
    kernel = Kernel("a", "b")
    for access in (kernel.write, kernel.read):
        for buffer in kernel.buffers:
            access(buffer)
    lines = print_block(derived(kernel)).splitlines()
    [position] = (i for i, line in enumerate(lines) if "barrier" in line)
    assert "shared_store" in lines[position - 1]
    assert "shared_load" in lines[position + 1]


def test_what_the_compiler_guards_by_itself_is_dropped():
    kernel = Kernel("a")
    kernel.write(*kernel.buffers)
    kernel.read(*kernel.buffers)
    assert "barrier" in print_block(derived(kernel))
    assert "barrier" not in print_block(derived(kernel, guards_shared_memory=True))


def test_a_hazard_across_iterations_keeps_a_barrier():
    kernel = Kernel("a")
    kernel.repeat(lambda i: kernel.write(*kernel.buffers) or kernel.read(*kernel.buffers))
    assert_prints(
        derived(kernel),
        """
        loop(i_stop, step 1)
          (i: int32)
          a.2 = barrier(a, block)
          shared_store(a.2, slot, x)
          a.6 = barrier(a.2, block)
          y: float32 = shared_load(a.6, slot)
          store(out, y)
        """,
    )


def test_reading_back_an_output_gets_one_barrier_between_the_loops():
    kernel = Kernel()
    builder, out = kernel.builder, kernel.out
    other = builder.argument("other", out.type)
    kernel.repeat(lambda i: builder.store(builder.offset("p", out, i), kernel.x, None))
    kernel.repeat(lambda i: builder.store(other, builder.load("y", builder.offset("p", out, i), None), None))
    assert_prints(
        merge_duplicates(hoist_invariants(derived(kernel, guards_shared_memory=True))),
        """
        loop(i_stop, step 1)
          (i: int32)
          p: *float32 = offset(out, i)
          store(p, x)
        out.2: *float32 = barrier(out, block)
        loop(i_stop, step 1)
          (i_2: int32)
          p_2: *float32 = offset(out.2, i_2)
          y: float32 = load(p_2)
          store(other, y)
        """,
    )


def test_a_store_by_the_copy_engine_keeps_its_fence():
    kernel = Kernel("a")
    descriptor = kernel.builder.argument("map", Type(FLOAT32, (1,), storage="descriptor"))
    kernel.write(*kernel.buffers)
    kernel.builder.effect("tma_store", *kernel.buffers, kernel.slot, descriptor, kernel.slot)
    assert_prints(
        derived(kernel, guards_shared_memory=True),
        """
        shared_store(a, slot, x)
        a.3 = barrier(a, fence)
        tma_store(a.3, slot, map, slot)
        """,
    )


def test_a_buffer_cannot_be_used_around_its_barrier():
    kernel = Kernel("a")
    explicit.barrier(kernel.builder, BLOCK, *kernel.buffers)
    kernel.write(*kernel.buffers)
    with pytest.raises(InvalidProgram, match="a is not defined at: shared_store"):
        verify(kernel.builder.finish())


def waiting_on(phase_of):
    kernel = Kernel("a")
    full = explicit.mbarriers(kernel.builder, "full", 2)
    explicit.wait(kernel.builder, full, kernel.slot, phase_of(kernel), *kernel.buffers)
    return kernel.builder.finish()


def test_a_phase_can_be_flipped_and_advanced():
    verify(waiting_on(lambda k: Ring.start(k.builder, 2).advanced(k.builder).phase.flipped(k.builder)))


def test_the_verifier_refuses_a_counter_as_a_phase():
    with pytest.raises(InvalidProgram, match=r"types do not fit the op: .*mbarrier_wait"):
        verify(waiting_on(lambda kernel: Phase(kernel.slot)))


def test_the_verifier_refuses_arithmetic_on_a_phase():
    def doubled(kernel):
        even = Phase.of(kernel.builder, "even").value
        return Phase(kernel.builder.apply("add", even, even))

    with pytest.raises(InvalidProgram, match="a phase can only be flipped, advanced or waited for"):
        verify(waiting_on(doubled))


def test_mypy_refuses_a_counter_as_a_phase(tmp_path):
    pytest.importorskip("mypy")
    program = """
        from inductor_ext.ir.gluon import explicit
        from inductor_ext.ir.builder import Builder
        from inductor_ext.ir.program import Value

        def f(builder: Builder, full: Value, counter: Value, phase: explicit.Phase) -> None:
            explicit.wait(builder, full, counter, phase)
            explicit.wait(builder, full, counter, counter)
    """
    (tmp_path / "probe.py").write_text(dedent(program))
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\nno_site_packages = True\n")
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "probe.py"]
    result = subprocess.run([*command, "--cache-dir", tmp_path], capture_output=True, text=True, check=False)
    [error] = (line for line in result.stdout.splitlines() if "error:" in line)
    assert 'probe.py:8: error: Argument 4 to "wait" has incompatible type "Value"; expected "Phase"' in error
