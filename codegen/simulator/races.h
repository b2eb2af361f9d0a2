// Finds data races among CUDA threads, from the calls that g++'s -fsanitize=thread puts before each access.
//
// It replaces ThreadSanitizer's own library, which spends a millisecond and a megabyte on each thread. A block that
// has passed a barrier is one entry of a clock here, so a clock stays short however many threads a grid has.
#pragma once
#include <memory>
#include <vector>

#include "threads.h"

namespace simt::races {

extern bool watching;  // True once code built with -fsanitize=thread is loaded.

// All that a thread, or a whole block, did before `time`.
struct Past {
  uint32_t who, time;
};
using Clock = std::shared_ptr<const std::vector<Past>>;

struct Thread {
  uint32_t number;          // In the grid.
  Clock known;              // What is ordered before its next access.
  Clock fenced, unclaimed;  // What its relaxed stores publish, and what its next fence acquires.
  Clock last_read;
};

// Collects what the threads at a barrier know.
class Meeting {
 public:
  void add(const Thread& thread, bool whole_block);
  Clock close();

 private:
  std::vector<Clock> clocks;
  std::vector<Past> arrivals;
};

void begin_launch(unsigned block_size);
void ignore(const void* start, size_t bytes);  // Memory that is private or never written.
void forget(const void* start, size_t bytes);  // Shared memory that a new block takes over.
void learn(Thread& thread, const Clock& clock);
void access(Thread& thread, const void* address, size_t bytes, bool writes, const void* code);
void atomic(Thread& thread, const void* address, size_t bytes, Atomic kind, Order order, const void* code);
void fence(Thread& thread);
Thread* running();  // Null in host code.

}  // namespace simt::races
