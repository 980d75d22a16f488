"""A program's own counters, in shared memory, and the count of programs that have finished.

Triton has no words for shared memory, and before 3.9 the cost of `tl.histogram` grows with its
number of bins. So these few instructions are written in PTX. Where there is no PTX, as in the
interpreter, `counters` points to global memory.
"""

import triton
import triton.language as tl

# 32 KB. With what Triton allots itself, a kernel must stay within the 48 KB that need no opt-in.
COUNTERS = tl.constexpr(8192)
# The last takes the patterns that have no counter of their own.
FAR = tl.constexpr(COUNTERS.value - 1)
_DECLARE = tl.constexpr(
    f"{{ .shared .align 16 .b32 counters[{COUNTERS.value}]; mov.u32 $0, counters; }}"
)
_CLEAR = tl.constexpr("st.shared.u32 [$1], 0; mov.u32 $0, 0;")
_COUNT = tl.constexpr("red.shared.add.u32 [$1], 1; mov.u32 $0, 0;")
# It takes a thread's 16 values at once: results are $0 on, slots $16 on, patterns $32 on, and the
# table $48. Nearly always one branch skips it all.
_COUNT_FAR = tl.constexpr(
    "{ .reg .pred far; .reg .u32 top; .reg .u64 address; mov.u32 top, 0;"
    + "".join(f"mov.u32 ${i}, 0; max.u32 top, top, ${16 + i};" for i in range(16))
    + f"setp.eq.u32 far, top, {FAR.value}; @!far bra DONE;"
    + "".join(
        f"setp.eq.u32 far, ${16 + i}, {FAR.value}; mad.wide.u32 address, ${32 + i}, 8, $48;"
        "@far red.global.add.u64 [address], 1;"
        for i in range(16)
    )
    + "DONE: }"
)
_FAR_OPERANDS = tl.constexpr(",".join(["=&r"] * 16 + ["r"] * 32 + ["l"] * 16))
_READ = tl.constexpr("ld.shared.u32 $0, [$1];")


@triton.jit
def cleared_counters(spare: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return this program's counters. Without PTX they are its part of `spare`."""
    slots = tl.arange(0, COUNTERS)
    if PTX:
        counters = tl.inline_asm_elementwise(_DECLARE, "=r", [], tl.int32, False, 1)
        tl.inline_asm_elementwise(_CLEAR, "=r,r", [counters + 4 * slots], tl.int32, False, 1)
    else:
        counters = spare + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * COUNTERS
        tl.store(counters + slots, 0)
    tl.debug_barrier()
    return counters


@triton.jit
def count(
    counters: tl.tensor, slots: tl.tensor, patterns: tl.tensor, table: tl.tensor, PTX: tl.constexpr
) -> None:
    """Count each pattern in its slot, and in `table` if that slot is FAR.

    Each thread holds 16 patterns of its own. Triton's atomic would move them between threads.
    """
    if PTX:
        tl.inline_asm_elementwise(_COUNT, "=r,r", [counters + 4 * slots], tl.int32, False, 1)
        operands = [slots, patterns, table.to(tl.int64)]
        tl.inline_asm_elementwise(_COUNT_FAR, _FAR_OPERANDS, operands, tl.int32, False, 16)
    else:
        tl.atomic_add(counters + slots, 1, sem="relaxed")
        tl.atomic_add(table + patterns, 1, mask=slots == FAR, sem="relaxed")


@triton.jit
def read_counters(counters: tl.tensor, slots: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        found = tl.inline_asm_elementwise(_READ, "=r,r", [counters + 4 * slots], tl.int32, False, 1)
    else:
        found = tl.load(counters + slots, cache_modifier=".cg")
    return found.to(tl.uint32).to(tl.int64)


@triton.jit
def is_last(arrivals: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Return whether this is the last of so many programs to get here, and leave `arrivals` at 0.

    The barriers and the atomic publish what each program has stored to the one that comes last.
    """
    tl.debug_barrier()
    before = tl.atomic_add(arrivals, 1, mask=programs > 1, sem="acq_rel")
    tl.debug_barrier()
    last = (programs > 1) & (before == programs - 1)
    tl.store(arrivals, 0, mask=last)
    return last | (programs == 1)
