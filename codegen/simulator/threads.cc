// Warp operations, barriers, shared memory, atomics and half precision.
#include <math.h>
#include <string.h>

#include "machine.h"

namespace simt {

namespace {

constexpr unsigned kRankShift = 24;  // A shared address is a block's rank, then an offset.
constexpr size_t kGap = 2048, kStaticLimit = 48 << 10;

template <class Visit>
void each_lane(Warp& warp, uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(warp.lanes[__builtin_ctz(lanes)]);
}

// Completes the operation that `first` waits at, if all its partners have come.
void settle_warp(const Thread& first) {
  Warp& warp = *first.warp;
  uint32_t partners = first.mask & warp.live, ballot = 0;
  if (partners & ~warp.meeting) return;
  bool together = true;
  each_lane(warp, partners, [&](Thread& thread) {
    together &= thread.mask == first.mask;
    ballot |= uint32_t(thread.value != 0) << thread.lane;
  });
  if (!together) return;
  bool orders = races::watching && first.operation == kSyncWarp;
  races::Meeting meeting;
  each_lane(warp, partners, [&](Thread& thread) {
    if (thread.operation != first.operation || thread.line != first.line)
      fail("divergent warp: its lanes meet at lines %d and %d", first.line, thread.line);
    uint64_t sent = partners >> thread.source & 1 ? warp.lanes[thread.source].value : ~uint64_t(0);
    thread.result = first.operation == kBallot ? ballot : sent;
    if (orders) meeting.add(thread.history, false);
  });
  if (orders) each_lane(warp, partners, [clock = meeting.close()](Thread& thread) { thread.history.known = clock; });
  warp.meeting &= ~partners;
  warp.ready |= partners;
}

void settle_cluster(Cluster& cluster) {
  if (!cluster.arrived || cluster.arrived < cluster.live) return;
  cluster.arrived = 0;
  ++cluster.phase;
  if (races::watching) cluster.released = cluster.meeting.close();
  for (Block& block : cluster.blocks)
    for (Thread& thread : block.threads)
      if (thread.waits_for_cluster) wake(thread);
}

void prepare(Block& block, const Variable& variable) {
  permit(block.shared + variable.offset, variable.bytes);
  memset(block.shared + variable.offset, kPoison, variable.bytes);
}

size_t shared_end() { return grid.variables.empty() ? 0 : grid.variables.back().offset + grid.variables.back().bytes; }

// Rounds to the nearest value with this many bits of exponent and of fraction, and gives its 16 bits.
uint16_t narrow(double value, int exponent_bits, int fraction_bits) {
  int bias = (1 << (exponent_bits - 1)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  if (isnan(value)) return 0x7FFF;
  int exponent = fmin(fmax(logb(value), 1 - bias), bias + 1);
  double steps = nearbyint(scalbn(fabs(value), fraction_bits - exponent));
  return signbit(value) << 15 | int(fmin(steps + ((exponent + bias - 1) << fraction_bits), infinity));
}

}  // namespace

uint64_t meet_warp(WarpOperation operation, unsigned mask, uint64_t value, unsigned source, int line) {
  Thread& thread = *current;
  if (!(mask >> thread.lane & 1)) fail("the mask %#x at line %d leaves out the calling lane", mask, line);
  thread.operation = operation, thread.mask = mask, thread.value = value, thread.source = source, thread.line = line;
  thread.warp->meeting |= 1u << thread.lane;
  thread.warp->ready &= ~(1u << thread.lane);
  settle_warp(thread);
  bool done = thread.warp->ready >> thread.lane & 1;
  done ? yield() : suspend();
  return thread.result;
}

uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t value, unsigned argument, unsigned width, int line) {
  if (width - 1 > 31 || width & (width - 1)) fail("the shuffle at line %d has width %u", line, width);
  int lane = current->lane, first = lane & ~(width - 1), last = first + width - 1, by = argument % 32;
  int source = kind == kIndex ? first + by % width : kind == kUp ? lane - by : lane ^ by;
  bool valid = kind == kUp ? source >= first : source <= last;
  return meet_warp(kShuffle, mask, value, valid ? source : lane, line);
}

unsigned meet_block(bool vote, int line) {
  Thread& thread = *current;
  Block& block = *thread.block;
  if (block.live < block.threads.size())
    fail("divergent barrier: threads have returned before the one at line %d", line);
  if (block.arrived && block.barrier_line != line)
    fail("divergent barrier: the threads of a block wait at lines %d and %d", block.barrier_line, line);
  block.barrier_line = thread.line = line;
  block.votes += vote;
  if (races::watching) block.meeting.add(thread.history, true);
  if (++block.arrived < block.live) {
    suspend();
    return thread.result;
  }
  races::Clock clock = races::watching ? block.meeting.close() : nullptr;
  for (Thread& other : block.threads) {
    other.result = block.votes;
    other.history.known = clock;
    wake(other);
  }
  block.arrived = block.votes = 0;
  yield();
  return thread.result;
}

void arrive_at_cluster(bool releases) {
  Cluster& cluster = *current->block->cluster;
  if (current->arrivals++ != current->waits) fail("a thread arrives twice at the cluster's barrier without waiting");
  if (races::watching && (releases || current->has_fenced)) cluster.meeting.add(current->history, false);
  current->has_fenced = false;
  ++cluster.arrived;
  settle_cluster(cluster);
  yield();
}

void wait_for_cluster() {
  Thread& thread = *current;
  Cluster& cluster = *thread.block->cluster;
  if (++thread.waits != thread.arrivals) fail("a thread waits at the cluster's barrier without arriving");
  thread.waits_for_cluster = true;
  if (cluster.phase < thread.waits) suspend();
  thread.waits_for_cluster = false;
  thread.block->waits = thread.waits;
  if (races::watching) races::learn(thread.history, cluster.released);
}

void release_shared() { current->has_fenced = true; }

void queue_copy(void* to, const void* from, size_t bytes) { current->copies.push_back({to, from, bytes}); }

void finish_copies() {
  for (const Copy& copy : current->copies) memcpy(copy.to, copy.from, copy.bytes);
  current->copies.clear();
}

void leave() {
  Thread& thread = *current;
  Warp& warp = *thread.warp;
  Block& block = *thread.block;
  if (block.arrived) fail("divergent barrier: a thread returns while others wait at line %d", block.barrier_line);
  if (!--block.live && block.waits < block.needed_waits)
    fail("a block exits with no cluster barrier after another block's access to its shared memory");
  warp.live &= ~(1u << thread.lane);
  each_lane(warp, warp.meeting, settle_warp);
  --block.cluster->live;
  block.cluster->arrived -= thread.arrivals > block.cluster->phase;
  settle_cluster(*block.cluster);
  ++grid.progress;
}

void prepare_shared(Block& block) {
  forbid(block.shared, kArenaBytes / 2);
  if (races::watching) races::forget(block.shared, shared_end());
  for (const Variable& variable : grid.variables) prepare(block, variable);
}

void* shared_variable(const void* declaration, size_t bytes, size_t alignment) {
  if (!bytes) declaration = nullptr;
  for (const Variable& variable : grid.variables)
    if (variable.declaration == declaration) return current->block->shared + variable.offset;
  size_t fixed = bytes;
  for (const Variable& variable : grid.variables) fixed += variable.declaration ? variable.bytes : 0;
  if (fixed > kStaticLimit || fixed + grid.dynamic_bytes > grid.shared_limit)
    fail("invalid launch: %zu static and %zu dynamic bytes of shared memory are too many", fixed, grid.dynamic_bytes);
  // It is aligned no better than declared, or than AddressSanitizer needs.
  size_t offset = (shared_end() / kGap + 2) * kGap + (alignment < 8 ? 8 : alignment);
  grid.variables.push_back({declaration, offset, bytes ? bytes : grid.dynamic_bytes});
  for (Cluster& cluster : grid.resident)
    for (Block& block : cluster.blocks) prepare(block, grid.variables.back());
  return current->block->shared + offset;
}

uint32_t to_shared(const void* generic) {
  size_t offset = (const char*)generic - current->block->cluster->blocks[0].shared;
  if (offset / kArenaBytes >= volume(grid.cluster_size)) fail("an address that is not in shared memory is used as one");
  return offset / kArenaBytes << kRankShift | offset % kArenaBytes;
}

uint32_t in_block(uint32_t address, unsigned rank) {
  if (rank >= volume(grid.cluster_size)) fail("the cluster has no block of rank %u", rank);
  return rank << kRankShift | address % (1 << kRankShift);
}

void* from_shared(uint32_t address, size_t bytes) {
  unsigned rank = address >> kRankShift, offset = address % (1 << kRankShift);
  bool inside = false;
  for (const Variable& variable : grid.variables)
    inside |= offset >= variable.offset && offset + bytes <= variable.offset + variable.bytes;
  if (!inside || rank >= volume(grid.cluster_size)) fail("an access of %zu bytes is outside shared memory", bytes);
  Block& owner = current->block->cluster->blocks[rank];
  if (&owner != current->block) {
    if (!current->waits)
      fail("another block's shared memory is used before a cluster barrier shows that it has started");
    if (!owner.live) fail("the shared memory of a block that has exited is used");
    if (owner.needed_waits <= current->arrivals) owner.needed_waits = current->arrivals + 1;
  }
  return owner.shared + offset;
}

void begin_atomic(const void* address, size_t bytes, Atomic kind, Order order) {
  if (uintptr_t(address) % bytes) fail("misaligned atomic access of %zu bytes", bytes);
  kind == kLoad ? pause() : yield();
  grid.progress += kind != kLoad;
  if (races::watching) races::atomic(current->history, address, bytes, kind, order, __builtin_return_address(0));
}

void copy_unwatched(void* to, const void* from, size_t bytes) { memmove(to, from, bytes); }

void fence() {
  if (races::watching) races::fence(current->history);
}

uint16_t to_half(double value) { return narrow(value, 5, 10); }
uint16_t to_brain(double value) { return narrow(value, 8, 7); }
float widen(Brain value) { return __builtin_bit_cast(float, uint32_t(value.bits) << 16); }

float widen(Half value) {
  int exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
  float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return value.bits >> 15 ? -size : size;
}

}  // namespace simt
