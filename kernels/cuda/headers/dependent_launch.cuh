// Programmatic dependent launch. From sm_90 on, a kernel may start while the launch ahead of it still runs, and so
// hides its own launch and set-up behind that one's work. On older GPUs these functions do nothing.
//
// Every kernel calls `release_dependents` first, and every thread calls `await_predecessor` before it ends, or else a
// chain of three launches would not be ordered. Until that wait a thread may read weights and its parameters. It must
// read nothing else, and write no global memory, since the arena gives a dead buffer's place to the next step at once.
#pragma once
#include "types.cuh"

#if __CUDA_ARCH__ >= 900

// Marks a pointer to a buffer that steps write. `__restrict__` would promise that no other grid writes it while this
// one runs, and the compiler would then be free to move its loads above the wait. Without it, no load moves above a
// store either, so code that wants its loads to overlap must put them first.
#define UNALIASED

// The next launch may start once every block of this one has called this.
DEVICE void release_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits until the launch ahead has ended, and its writes can be seen.
DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

#else

#define UNALIASED __restrict__
DEVICE void release_dependents() {}
DEVICE void await_predecessor() {}

#endif
