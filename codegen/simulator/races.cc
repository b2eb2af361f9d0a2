#include "races.h"

#include <dlfcn.h>

#include <algorithm>
#include <unordered_map>

namespace simt::races {

bool watching;

namespace {

constexpr uint32_t kBlock = 1u << 31;  // Marks a `who` that is a block.
constexpr size_t kPage = 4096, kWord = 4, kKept = 4;

struct Access {
  uint32_t thread, time;
  uint32_t site : 26, bytes : 4, writes : 1, atomic : 1;  // `bytes` has a bit for each byte of the word.
};
struct Page {
  Access words[kPage / kWord][kKept];
};

uint32_t now, threads_per_block;
std::unordered_map<uintptr_t, Page> pages;
std::unordered_map<const void*, Clock> published;
std::unordered_map<const void*, uint32_t> site_numbers;
std::vector<const void*> sites;
std::vector<std::pair<uintptr_t, size_t>> ignored;

uint32_t block_of(uint32_t thread) { return kBlock | thread / threads_per_block; }
bool by_who(const Past& left, const Past& right) { return left.who < right.who; }

uint32_t time_of(const std::vector<Past>& clock, uint32_t who) {
  auto found = std::lower_bound(clock.begin(), clock.end(), Past{who, 0}, by_who);
  return found != clock.end() && found->who == who ? found->time : 0;
}

// The latest time of each, without the threads that their block's entry covers.
Clock tidy(std::vector<Past> all) {
  std::sort(all.begin(), all.end(), by_who);
  std::vector<Past> latest;
  for (const Past& past : all) {
    if (latest.empty() || latest.back().who != past.who) latest.push_back(past);
    latest.back().time = std::max(latest.back().time, past.time);
  }
  all.clear();
  for (const Past& past : latest)
    if (past.who & kBlock || past.time > time_of(latest, block_of(past.who))) all.push_back(past);
  return std::make_shared<std::vector<Past>>(std::move(all));
}

Clock join(const Clock& left, const Clock& right) {
  if (!left || !right || left == right) return left ? left : right;
  std::vector<Past> all = *left;
  all.insert(all.end(), right->begin(), right->end());
  return tidy(std::move(all));
}

Clock released_by(const Thread& thread) {
  Meeting alone;
  alone.add(thread, false);
  return alone.close();
}

bool ordered(const Access& earlier, const Thread& thread) {
  if (earlier.thread == thread.number) return true;
  const Clock& clock = thread.known;
  return clock &&
         (earlier.time < time_of(*clock, block_of(earlier.thread)) || earlier.time < time_of(*clock, earlier.thread));
}

// The offset in its file, which the Python side turns into a line.
size_t offset_of(const Access& access) {
  Dl_info found;
  dladdr(sites[access.site], &found);
  return (const char*)sites[access.site] - (const char*)found.dli_fbase - 1;
}

[[noreturn]] void report(const Access& earlier, const Access& later) {
  fail("data race: a %s at <%#zx> is not ordered after a %s at <%#zx> by thread %u of block %u",
       later.writes ? "write" : "read", offset_of(later), earlier.writes ? "write" : "read", offset_of(earlier),
       earlier.thread % threads_per_block, earlier.thread / threads_per_block);
}

// Keeps the new access in place of one that it makes redundant, else of a free slot, else of a read.
void record(Access (&kept)[kKept], const Access& access, const Thread& thread) {
  static unsigned turn;
  Access* slot = nullptr;
  for (Access& old : kept) {
    bool conflicts = old.bytes & access.bytes && (old.writes || access.writes) && !(old.atomic && access.atomic);
    bool covered = !(old.bytes & ~access.bytes) && old.writes <= access.writes && old.atomic >= access.atomic;
    if (old.bytes && (conflicts || covered)) {
      if (!ordered(old, thread)) {
        if (conflicts) report(old, access);
      } else if (covered) {
        old.bytes = 0;
      }
    }
    if (!old.bytes) slot = &old;
  }
  for (size_t tried = 0; !slot; ++tried)
    if (Access& old = kept[++turn % kKept]; !old.writes || tried == kKept) slot = &old;
  *slot = access;
}

void watch(Thread& thread, uintptr_t at, size_t bytes, bool writes, bool atomic, const void* code) {
  for (auto [start, length] : ignored)
    if (at - start < length) return;
  auto [site, fresh] = site_numbers.try_emplace(code, sites.size());
  if (fresh) sites.push_back(code);
  for (uintptr_t end = at + bytes; at < end;) {
    size_t count = std::min(end - at, kWord - at % kWord);
    Access access{thread.number, now, site->second, ((1u << count) - 1) << at % kWord, writes, atomic};
    record(pages[at / kPage].words[at % kPage / kWord], access, thread);
    at += count;
  }
}

}  // namespace

void Meeting::add(const Thread& thread, bool whole_block) {
  if (thread.known && std::find(clocks.begin(), clocks.end(), thread.known) == clocks.end())
    clocks.push_back(thread.known);
  uint32_t who = whole_block ? block_of(thread.number) : thread.number;
  if (arrivals.empty() || arrivals.back().who != who) arrivals.push_back({who, 0});
  arrivals.back().time = ++now;
}

Clock Meeting::close() {
  for (const Clock& clock : clocks) arrivals.insert(arrivals.end(), clock->begin(), clock->end());
  clocks.clear();
  return tidy(std::move(arrivals));
}

void begin_launch(unsigned block_size) {
  threads_per_block = block_size;
  now = 0;
  pages.clear();
  published.clear();
}

void ignore(const void* start, size_t bytes) { ignored.emplace_back(uintptr_t(start), bytes); }

void forget(const void* start, size_t bytes) {
  for (uintptr_t page = uintptr_t(start) / kPage; page * kPage < uintptr_t(start) + bytes; ++page) pages.erase(page);
}

void learn(Thread& thread, const Clock& clock) { thread.known = join(thread.known, clock); }

void access(Thread& thread, const void* address, size_t bytes, bool writes, const void* code) {
  watch(thread, uintptr_t(address), bytes, writes, false, code);
}

void atomic(Thread& thread, const void* address, size_t bytes, Atomic kind, Order order, const void* code) {
  Clock& held = published[address];
  if (kind != kStore && order & kAcquire) {
    if (held != thread.last_read) learn(thread, thread.last_read = held);
  } else if (kind != kStore) {
    thread.unclaimed = join(thread.unclaimed, held);
  }
  watch(thread, uintptr_t(address), bytes, kind != kLoad, true, code);
  if (kind == kLoad) return;
  Clock given = order & kRelease ? released_by(thread) : thread.fenced;
  held = kind == kUpdate ? join(held, given) : given;
}

void fence(Thread& thread) {
  learn(thread, std::move(thread.unclaimed));
  thread.fenced = released_by(thread);
}

}  // namespace simt::races

#define HOOK(name, bytes, writes, ...)                                                   \
  extern "C" void __tsan_##name(const void* address, ##__VA_ARGS__) {                    \
    if (auto* thread = simt::races::running())                                           \
      simt::races::access(*thread, address, bytes, writes, __builtin_return_address(0)); \
  }
#define HOOKS(bytes)              \
  HOOK(read##bytes, bytes, false) \
  HOOK(write##bytes, bytes, true)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
HOOK(read_range, bytes, false, size_t bytes)
HOOK(write_range, bytes, true, size_t bytes)
extern "C" void __tsan_init() { simt::races::watching = true; }
