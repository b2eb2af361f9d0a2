// What a running CUDA thread can ask of the simulated machine.
#pragma once
#include "cuda_runtime.h"

namespace simt {

struct Position {
  dim3 thread, block, block_size, grid_size;
};
extern Position position;  // Of the running thread.

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
void check_stack();
bool declare_kernel(const void* kernel, dim3 cluster, unsigned most_threads = 1024, unsigned least_blocks = 0);

enum WarpOperation { kShuffle, kBallot, kSyncWarp };
uint64_t meet_warp(WarpOperation operation, unsigned mask, uint64_t value, unsigned source, int line);
enum Shuffle { kIndex, kUp, kButterfly };
uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t value, unsigned argument, unsigned width, int line);
unsigned meet_block(bool vote, int line);  // Gives the number of true votes.
void arrive_at_cluster(bool releases);
void wait_for_cluster();
void release_shared();  // The thread's next arrival orders its accesses to shared memory, though it is relaxed.
void queue_copy(void* to, const void* from, size_t bytes);
void finish_copies();

// `declaration` tells the `__shared__` variables apart; the dynamic one has no size.
void* shared_variable(const void* declaration, size_t bytes, size_t alignment);
uint32_t to_shared(const void* generic);
void* from_shared(uint32_t address, size_t bytes);
uint32_t in_block(uint32_t address, unsigned rank);

enum Order { kRelaxed = 0, kAcquire = 1, kRelease = 2, kAcquireRelease = 3 };
enum Atomic { kLoad, kStore, kUpdate };
// Lets other threads run, then orders memory. The caller makes the access itself, before its next call.
void begin_atomic(const void* address, size_t bytes, Atomic kind, Order order);
void copy_unwatched(void* to, const void* from, size_t bytes);
void fence();
void pause();

struct Half {
  uint16_t bits;
};
struct Brain {
  uint16_t bits;
};
float widen(Half value);
float widen(Brain value);
uint16_t to_half(double value);
uint16_t to_brain(double value);

}  // namespace simt
