// Runs a grid: one fiber a thread, a few clusters resident at a time, and every choice of order drawn from the seed.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "machine.h"

namespace simt {

Grid grid;
Thread* current;
Position position;

namespace {

constexpr size_t kMostResident = 4, kMostThreads = 16 * 1024, kMostBlocks = 16 * kMostResident;
constexpr size_t kStackBytes = (512 << 10) + 320;  // Not a power of two, which would map all to one cache set.
constexpr uint64_t kPatience = 1 << 16;            // Polls by each warp, with nothing changing, that mean a deadlock.

Fiber scheduler, fibers[kMostThreads];
std::vector<Warp*> warps;

uint64_t draw(uint64_t bound) {
  static uint64_t state = strtoull(getenv("SCANFOLD_SIMULATOR_SEED") ?: "0", nullptr, 10);
  uint64_t mixed = state += 0x9E3779B97F4A7C15;  // SplitMix64.
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return (mixed >> 32) * bound >> 32;
}

char* reserve(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail("the simulator cannot reserve %zu bytes of address space", bytes);
  madvise(start, bytes, MADV_NOHUGEPAGE);
  return (char*)start;
}

void run_threads() {
  Fiber::arrive(scheduler);
  for (;;) {
    grid.kernel.call(grid.kernel.arguments);
    leave();
    suspend();
  }
}

Fiber* fiber(size_t number) {
  static char* stacks = [] {
    char* start = reserve(kMostThreads * kStackBytes);
    races::ignore(start, kMostThreads * kStackBytes);
    races::ignore(&position, sizeof position);
    return start;
  }();
  if (!fibers[number].stack) fibers[number] = {stacks + number * kStackBytes, kStackBytes, run_threads};
  return &fibers[number];
}

dim3 unravel(uint64_t number, dim3 size) {
  return dim3(number % size.x, number / size.x % size.y, number / size.x / size.y);
}

void start_block(Block& block, size_t slot, Position place) {
  static char* arenas = reserve(kMostBlocks * kArenaBytes);
  unsigned threads = volume(grid.block_size);
  uint64_t number = place.block.x + grid.size.x * (place.block.y + uint64_t(grid.size.y) * place.block.z);
  block.threads.resize(threads);
  block.warps.resize((threads + 31) / 32);
  block.shared = arenas + slot * kArenaBytes;
  block.live = threads;
  block.arrived = block.votes = block.needed_waits = block.waits = 0;
  prepare_shared(block);
  for (unsigned at = 0; at < threads; ++at) {
    Thread& thread = block.threads[at];
    Warp& warp = block.warps[at / 32];
    if (at % 32 == 0) warp = {&thread};
    place.thread = unravel(at, grid.block_size);
    thread = {place, fiber(slot * threads + at), &warp, &block, at % 32};
    thread.history.number = number * threads + at;
    warp.live = warp.ready |= 1u << thread.lane;
  }
}

void start_cluster(size_t slot, uint64_t number) {
  dim3 size = grid.cluster_size,
       at = unravel(number, {grid.size.x / size.x, grid.size.y / size.y, grid.size.z / size.z});
  Cluster& cluster = grid.resident[slot];
  cluster.blocks.resize(volume(size));
  cluster.live = volume(size) * volume(grid.block_size);
  cluster.arrived = cluster.phase = 0;
  cluster.meeting = {};
  for (unsigned rank = 0; rank < volume(size); ++rank) {
    dim3 inner = unravel(rank, size);
    dim3 block(at.x * size.x + inner.x, at.y * size.y + inner.y, at.z * size.z + inner.z);
    cluster.blocks[rank].cluster = &cluster;
    start_block(cluster.blocks[rank], slot * volume(size) + rank, {{}, block, grid.block_size, grid.size});
  }
}

bool spins(const Warp& warp) { return warp.polls_since == grid.progress && warp.polls > kPatience; }

[[noreturn]] void report_deadlock() {
  for (Warp* warp : warps)
    if (warp->ready) {
      current = &warp->lanes[__builtin_ctz(warp->ready)];
      fail("deadlock: threads poll for a change that no running block makes, with %zu resident", grid.resident.size());
    }
  Warp& warp = **std::find_if(warps.begin(), warps.end(), [](Warp* warp) { return warp->live; });
  current = &warp.lanes[__builtin_ctz(warp.live)];
  if (current->waits_for_cluster) fail("deadlock: not every thread reaches the cluster's barrier");
  fail("deadlock: not every thread reaches the barrier or warp operation at line %d", current->line);
}

// Null when every resident thread has returned.
Warp* choose_warp() {
  size_t first = draw(warps.size());
  bool live = false;
  for (size_t step = 0; step < warps.size(); ++step) {
    Warp* warp = warps[(first + step) % warps.size()];
    if (warp->ready && !spins(*warp)) return warp;
    live |= warp->live != 0;
  }
  if (live) report_deadlock();
  return nullptr;
}

// Turns vary widely in length, so that a warp can run far ahead of the others.
void take_turn(Warp& warp) {
  uint64_t polls = warp.polls;
  for (unsigned steps = 1u << draw(13); steps && warp.ready && warp.polls - polls < 64; --steps) {
    unsigned first = draw(32);
    uint32_t rotated = warp.ready >> first | warp.ready << (32 - first) % 32;
    current = &warp.lanes[(first + __builtin_ctz(rotated)) % 32];
    position = current->position;
    scheduler.switch_to(*current->fiber);
  }
  current = nullptr;
}

}  // namespace

void run_grid() {
  std::vector<uint32_t> waiting(volume(grid.size) / volume(grid.cluster_size));
  for (size_t at = 0; at < waiting.size(); ++at) {
    waiting[at] = at;
    std::swap(waiting[at], waiting[draw(at + 1)]);
  }
  size_t fit = kMostThreads / (volume(grid.cluster_size) * volume(grid.block_size));
  size_t wanted = draw(8) ? 2 + draw(kMostResident - 1) : 1;
  grid.resident.resize(std::min({wanted, fit, waiting.size()}));
  races::begin_launch(volume(grid.block_size));
  warps.clear();
  for (size_t slot = 0; slot < grid.resident.size(); ++slot, waiting.pop_back()) {
    start_cluster(slot, waiting.back());
    for (Block& block : grid.resident[slot].blocks)
      for (Warp& warp : block.warps) warps.push_back(&warp);
  }
  while (Warp* warp = choose_warp()) {
    take_turn(*warp);
    Cluster* cluster = warp->lanes->block->cluster;
    if (cluster->live || waiting.empty()) continue;
    start_cluster(cluster - grid.resident.data(), waiting.back());
    waiting.pop_back();
  }
}

void check_stack() {
  if ((char*)__builtin_frame_address(0) < (char*)current->fiber->stack + kStackBytes / 8)
    fail("the kernel's local variables need more than the %zu KiB that the simulator has for a thread",
         kStackBytes >> 10);
}

void yield() { current->fiber->switch_to(scheduler); }

void suspend() {
  current->warp->ready &= ~(1u << current->lane);
  yield();
}

void wake(Thread& thread) { thread.warp->ready |= 1u << thread.lane; }

void pause() {
  Warp& warp = *current->warp;
  warp.polls = warp.polls_since == grid.progress ? warp.polls + 1 : 0;
  warp.polls_since = grid.progress;
  yield();
}

races::Thread* races::running() { return current ? &current->history : nullptr; }

static void name_thread() {
  if (!current) return;
  auto [thread, block, block_size, grid_size] = current->position;
  fprintf(stderr, "in thread (%u, %u, %u) of block (%u, %u, %u)\n", thread.x, thread.y, thread.z, block.x, block.y,
          block.z);
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  name_thread();
  _exit(EXIT_FAILURE);
}

}  // namespace simt

extern "C" void __asan_on_error() { simt::name_thread(); }
