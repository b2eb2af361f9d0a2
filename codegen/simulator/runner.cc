// Calls a module once, on a file that holds the device's memory: runner PLUGIN NAME MEMORY.
//
// Standard input is 64-bit words: the numbers of sizes, strides and arrays; the sizes; the strides; then for each array
// the offsets of its first element, its start and its end, and whether it is written.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "machine.h"

namespace {

constexpr size_t kFence = 4096;  // Bytes on each side of the workspace that must stay as they are.

std::vector<int64_t> read_words(size_t count) {
  std::vector<int64_t> words(count + 1);
  if (fread(words.data(), sizeof(int64_t), count, stdin) != count) simt::fail("the runner's input is cut short");
  return words;
}

template <class Function>
Function* find(char** arguments, const char* suffix) {
  void* plugin = dlopen(arguments[1], RTLD_NOW);
  void* found = plugin ? dlsym(plugin, (std::string(arguments[2]) + suffix).c_str()) : nullptr;
  if (!found) simt::fail("%s", dlerror());
  return (Function*)found;
}

}  // namespace

int main(int, char** arguments) {
  int file = open(arguments[3], O_RDWR);
  size_t bytes = lseek(file, 0, SEEK_END);
  char* memory = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  if (memory == MAP_FAILED) simt::fail("cannot map %s", arguments[3]);
  simt::forbid(memory, bytes);

  auto counts = read_words(3), sizes = read_words(counts[0]), strides = read_words(counts[1]);
  std::vector<void*> arrays;
  for (int64_t at = 0; at < counts[2]; ++at) {
    auto place = read_words(4);
    arrays.push_back(memory + place[0]);
    simt::permit(memory + place[1], place[2] - place[1]);
    if (!place[3]) simt::races::ignore(memory + place[1], place[2] - place[1]);
  }

  size_t needed = find<size_t(const int64_t*)>(arguments, "_workspace_bytes")(sizes.data());
  char* workspace;
  if (cudaMalloc(&workspace, needed + 2 * kFence)) simt::fail("no memory for a workspace of %zu bytes", needed);
  workspace += kFence;
  char* fences[] = {workspace - kFence, workspace + needed};
  for (char* fence : fences) simt::forbid(fence, kFence);

  using Call = int(void* const*, const int64_t*, const int64_t*, void*, size_t, void*);
  int status = find<Call>(arguments, "_call")(arrays.data(), sizes.data(), strides.data(), workspace, needed, nullptr);
  if (status) simt::fail("the launcher refused: %s", find<const char*(int)>(arguments, "_error_string")(status));
  for (char* fence : fences)
    for (size_t at = 0; at < kFence; ++at)
      if (fence[at] != char(simt::kPoison)) simt::fail("a kernel wrote outside the workspace");
  _exit(0);
}
