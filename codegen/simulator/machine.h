// The state of a running grid, shared by the scheduler and by what threads call.
#pragma once
#include <vector>

#include "fibers.h"
#include "races.h"

namespace simt {

constexpr unsigned char kPoison = 0xFF;  // A NaN in every float type.
constexpr size_t kArenaBytes = 1 << 20;  // The room for one block's shared memory, with gaps between the variables.

struct Block;
struct Cluster;
struct Warp;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Thread {
  Position position;
  Fiber* fiber;
  Warp* warp;
  Block* block;
  unsigned lane;
  WarpOperation operation;  // This and the next four describe the warp operation or barrier that it waits at.
  unsigned mask, source;
  int line;
  uint64_t value, result;
  unsigned arrivals, waits;  // At the cluster's barrier.
  bool waits_for_cluster, has_fenced;
  std::vector<Copy> copies;  // Started, and not yet waited for.
  races::Thread history;
};

struct Warp {
  Thread* lanes;
  uint32_t live, ready, meeting;  // A bit for each lane.
  uint64_t polls, polls_since;    // How often it has polled since the grid's `progress` had that value.
};

struct Block {
  Cluster* cluster;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  char* shared;
  unsigned live, arrived, votes;
  int barrier_line;
  unsigned needed_waits;  // The cluster barriers that it must pass, so as to outlive others' use of its memory.
  unsigned waits;
  races::Meeting meeting;
};

struct Cluster {
  std::vector<Block> blocks;
  unsigned live, arrived, phase;
  races::Meeting meeting;
  races::Clock released;
};

struct Variable {
  const void* declaration;
  size_t offset, bytes;
};

struct Grid {
  Kernel kernel;
  dim3 size, block_size, cluster_size;
  size_t dynamic_bytes, shared_limit;
  std::vector<Cluster> resident;
  std::vector<Variable> variables;
  uint64_t progress;  // Counts the events that can end a wait for a flag.
};

extern Grid grid;
extern Thread* current;

inline uint64_t volume(dim3 size) { return uint64_t(size.x) * size.y * size.z; }

void run_grid();
void yield();
void suspend();  // Until `wake`.
void wake(Thread& thread);
void leave();  // The current thread has returned: checks and releases what waits for it.
void prepare_shared(Block& block);

}  // namespace simt
