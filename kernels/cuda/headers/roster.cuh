// A barrier among blocks that is safe in an ordinary launch.
//
// Nothing promises that a grid's blocks run at once, since other work may hold some multiprocessors. So a team finds
// out which of its blocks do. Each signs a roster, which closes when it is full or when a block tires of waiting. Those
// that signed in time divide all the work, and wait only for each other. On a GPU with room, that is all of them.
#pragma once
#include "arrival.cuh"

DEVICE u32 load_acquire(const u32* counter) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(value)
                 : "l"(__cvta_generic_to_global(counter))
                 : "memory");
    return value;
}

// All threads of a block call each function together.
template <int BLOCKS> struct Roster {
    // A team's three counters lie this far apart, in cache lines of their own.
    static constexpr int SPACING = 32;
    // How often a block looks at an open roster before it closes it. Each look is a trip to L2.
    static constexpr int PATIENCE = 256;

    // The low half of `signatures` counts blocks. Closing copies that count to the high half.
    u32 *signatures, *arrivals, *departures;
    // This block's place, which is `members` or more if it came too late.
    int member, members;
    u32 expected = 0;

    // Blocks that will never wait for each other need no roster, and keep the places that the grid gave them.
    DEVICE Roster(u32* counters, int team, int place, bool will_wait)
        : signatures(counters + 3 * SPACING * team), arrivals(signatures + SPACING), departures(arrivals + SPACING),
          member(place), members(BLOCKS) {
        if (BLOCKS == 1 || !will_wait) {
            signatures = nullptr;
            return;
        }
        __shared__ int found[2];
        if (threadIdx.x == 0) {
            u32 word = atomicAdd(signatures, 1) + 1;
            found[0] = (word & 0xffff) - 1;
            ROLLED for (int looks = 0; word < BLOCKS; ++looks) {
                if (looks < PATIENCE) __nanosleep(20);
                else atomicCAS(signatures, word, word << 16 | word);
                word = load_acquire(signatures);
            }
            found[1] = word == BLOCKS ? BLOCKS : word >> 16;
        }
        __syncthreads();
        member = found[0];
        members = found[1];
    }

    // What any member wrote before this, all can read after it.
    DEVICE void synchronise() {
        __syncthreads();
        if constexpr (BLOCKS > 1) {
            expected += members;
            if (threadIdx.x == 0) {
                asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(arrivals))
                             : "memory");
                while (int(load_acquire(arrivals) - expected) < 0) __nanosleep(20);
            }
            __syncthreads();
        }
    }

    // Latecomers leave too. The last block to do so puts the counters back to zero.
    DEVICE void leave() const {
        if (threadIdx.x == 0 && signatures && count_arrival(departures, BLOCKS)) {
            atomicExch(signatures, 0);
            atomicExch(arrivals, 0);
        }
    }
};
