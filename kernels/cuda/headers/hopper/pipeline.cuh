// How the warps of a Hopper block work together. One producer warp starts TMA copies into rings of shared memory,
// and GROUPS consumer warpgroups multiply what arrives.
#pragma once
#include "dependent_launch.cuh"
#include "fold.cuh"
#include "tile.cuh"

constexpr int GROUP_THREADS = 128;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// Lane 0's value. The assembler then knows that the lanes agree, and keeps what follows from it in uniform
// registers, where TMA and `wgmma` need their operands.
DEVICE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

// True in one lane of a whole warp.
DEVICE bool elected() {
    u32 chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copies the box at a corner, innermost coordinate first. What lies outside the tensor arrives as zeros.
template <int RANK> DEVICE void copy_box(const TensorMap& map, u32 to, u32 barrier, const int (&at)[RANK]) {
#define COPY(SHAPE, CORNER, ...)                                                                                 \
    asm volatile("cp.async.bulk.tensor." SHAPE ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " \
                 "{%3, " CORNER "}], [%2];" ::"r"(to),                                                           \
                 "l"(&map), "r"(barrier), "r"(at[0]), __VA_ARGS__                                                \
                 : "memory")
    if constexpr (RANK == 2) COPY("2d", "%4", "r"(at[1]));
    else if constexpr (RANK == 3) COPY("3d", "%4, %5", "r"(at[1]), "r"(at[2]));
    else if constexpr (RANK == 4) COPY("4d", "%4, %5, %6", "r"(at[1]), "r"(at[2]), "r"(at[3]));
    else COPY("5d", "%4, %5, %6, %7", "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef COPY
}

// An `mbarrier`. A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
    u32 address;

    DEVICE void initialise(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    DEVICE void arrive_if(bool condition) const {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
                     "r"(u32(condition))
                     : "memory");
    }

    // Waits for the end of a phase, which must be the current one or the one before.
    DEVICE void await(u32 phase) const {
        asm volatile(
            "{ .reg .pred p;\n"
            "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
            "@!p bra again; }" ::"r"(address),
            "r"(phase % 2)
            : "memory");
    }
};

// STAGES slots of SLOT bytes from AT, with a full and an empty barrier each from BARRIERS. Producer and consumers
// both count the uses of a ring from 0, and a use's number gives its slot and its phase.
template <int AT, int SLOT, int STAGES, int BARRIERS> struct Ring {
    static constexpr int END = AT + STAGES * SLOT, BARRIERS_END = BARRIERS + 16 * STAGES;

    static DEVICE int slot(u32 use) { return AT + use % STAGES * SLOT; }
    static DEVICE Barrier full(u32 use) { return {shared_address(BARRIERS + use % STAGES * 16)}; }
    static DEVICE Barrier empty(u32 use) { return {full(use).address + 8}; }

    static DEVICE void initialise(int reading_groups, int fillers = 1) {
        EACH(STAGES) {
            full(e).initialise(fillers);
            empty(e).initialise(4 * reading_groups);
        }
    }

    // A new barrier counts as just past a phase, so the first round does not wait.
    static DEVICE void await_vacancy(u32 use) { empty(use).await(use / STAGES + 1); }

    // Has one lane of the producer run `copy(slot, barrier)`, which must start the copies of a whole slot.
    template <class Copy> static DEVICE void fill(u32 use, Copy copy) {
        await_vacancy(use);
        if (elected()) {
            full(use).arrive_expecting(SLOT);
            copy(slot(use), full(use));
        }
        __syncwarp();
    }

    static DEVICE void await(u32 use) { full(use).await(use / STAGES); }

    // Each consumer warp calls it once its products with the slot have ended.
    static DEVICE void release(u32 use, bool really = true) { empty(use).arrive_if(really && threadIdx.x % 32 == 0); }
};

// Makes the consumer groups use the tensor cores in rotation, so that the others do their scalar work meanwhile.
// Every `pass` must meet a `take` of the next group.
template <int GROUPS> struct Turns {
    int group;

    DEVICE void take() const {
        if (GROUPS > 1) asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * GROUP_THREADS) : "memory");
    }

    DEVICE void pass() const {
        const int next = group == GROUPS - 1 ? 0 : group + 1;
        if (GROUPS > 1) asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * GROUP_THREADS) : "memory");
    }

    // For groups that all take the same number of turns: these two give group 0 the first, and absorb the last.
    DEVICE void begin() const {
        if (group == GROUPS - 1) pass();
    }
    DEVICE void end() const {
        if (group == 0) take();
    }
};

struct Nothing {
    DEVICE void operator()() const {}
};

// Runs a kernel's three parts: `initialise()` on one thread, then `produce()` on the first warp and
// `consume(group)` on each warpgroup after the first. The first gives most of its registers to the others. The
// launch ahead may still be running during `initialise()`, and then while the first warp runs `fetch_weights()`.
template <int GROUPS, int PRODUCER_REGISTERS, class Kernel, class FetchWeights = Nothing>
DEVICE void specialise(const Kernel& kernel, FetchWeights fetch_weights = {}) {
    constexpr int AT_ENTRY = 512 / (GROUPS + 1) / 8 * 8;
    constexpr int CONSUMER_REGISTERS = ((GROUPS + 1) * AT_ENTRY - PRODUCER_REGISTERS) / GROUPS / 8 * 8;
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        kernel.step.prefetch_maps();
        kernel.initialise();
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    if (warp == 0) fetch_weights();
    await_predecessor();
    if (warp < 4) {
        if constexpr (GROUPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (warp == 0) kernel.produce();
    } else {
        if constexpr (GROUPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        kernel.consume(warp / 4 - 1);
    }
}
