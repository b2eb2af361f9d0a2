// The host's side of the CUDA runtime. Work runs when it is submitted, unless its stream is capturing a graph.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <functional>
#include <unordered_map>

#include "machine.h"

struct CUgraph_st {
  std::vector<std::function<void()>> nodes;
};
struct CUstream_st {
  CUgraph_st* capture = nullptr;
};

namespace {

constexpr size_t kDefaultShared = 48 << 10;

struct Attributes {
  size_t dynamic_bytes = 0;
  dim3 cluster;
  unsigned most_threads = 1024;
};

Attributes& attributes(const void* kernel) {
  static std::unordered_map<const void*, Attributes> known;
  return known[kernel];
}

unsigned captures;

cudaError_t submit(cudaStream_t stream, std::function<void()> work) {
  if (stream && stream->capture) stream->capture->nodes.push_back(std::move(work));
  else if (!stream && captures) return cudaErrorStreamCaptureUnsupported;
  else work();
  return cudaSuccess;
}

cudaError_t outside_capture() { return captures ? cudaErrorStreamCaptureUnsupported : cudaSuccess; }

// The most that one block can be given.
size_t shared_limit(int architecture) {
  switch (architecture) {
    case 75: return 64 << 10;
    case 80:
    case 87: return 163 << 10;
    case 90:
    case 100:
    case 103:
    case 110: return 227 << 10;
    default: return 99 << 10;
  }
}

const char* fault(const simt::Grid& grid, const Attributes& allowed) {
  using simt::volume;
  dim3 size = grid.size, cluster = grid.cluster_size;
  if (!volume(size) || size.x >> 31 || size.y >> 16 || size.z >> 16) return "the grid is empty or too large";
  if (!volume(grid.block_size) || volume(grid.block_size) > 1024 || grid.block_size.z > 64)
    return "the block is empty or too large";
  if (volume(grid.block_size) > allowed.most_threads) return "the block is larger than the kernel's launch bounds";
  if (volume(cluster) > 1 && grid.kernel.architecture < 90) return "clusters need sm_90 or later";
  if (!volume(cluster) || volume(cluster) > 8) return "the cluster is empty or too large";
  if (size.x % cluster.x || size.y % cluster.y || size.z % cluster.z) return "the grid is not whole clusters";
  if (grid.dynamic_bytes > (allowed.dynamic_bytes ?: kDefaultShared) || allowed.dynamic_bytes > grid.shared_limit)
    return "too much dynamic shared memory";
  return nullptr;
}

}  // namespace

cudaError_t simt::launch(const cudaLaunchConfig_t& config, const Kernel& kernel) {
  const Attributes& allowed = attributes(kernel.address);
  Grid wanted{kernel, config.gridDim, config.blockDim, allowed.cluster, config.dynamicSmemBytes};
  wanted.shared_limit = allowed.dynamic_bytes ? shared_limit(kernel.architecture) : kDefaultShared;
  if (const char* problem = fault(wanted, allowed)) {
    fprintf(stderr, "invalid launch: %s\n", problem);
    return cudaErrorInvalidConfiguration;
  }
  std::vector<char> arguments((const char*)kernel.arguments, (const char*)kernel.arguments + kernel.bytes);
  return submit(config.stream, [=] {
    grid = wanted;
    grid.kernel.arguments = arguments.data();
    run_grid();
  });
}

bool simt::declare_kernel(const void* kernel, dim3 cluster, unsigned most_threads, unsigned) {
  attributes(kernel).cluster = cluster;
  attributes(kernel).most_threads = most_threads;
  return true;
}

cudaError_t simt::allow_shared(const void* kernel, int bytes) {
  attributes(kernel).dynamic_bytes = bytes;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
  }
  return "unrecognized error code";
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (captures) return outside_capture();
  if (posix_memalign(address, 256, bytes)) return cudaErrorMemoryAllocation;
  memset(*address, simt::kPoison, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  return submit(nullptr, [=] { free(address); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return submit(stream, [=] { memmove(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  return submit(stream, [=] { memset(address, value, bytes); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind);
}
cudaError_t cudaMemset(void* address, int value, size_t bytes) { return cudaMemsetAsync(address, value, bytes); }
cudaError_t cudaDeviceSynchronize() { return outside_capture(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return outside_capture(); }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || stream->capture) return cudaErrorIllegalState;
  stream->capture = new CUgraph_st;
  ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!stream || !stream->capture) return cudaErrorIllegalState;
  *graph = stream->capture;
  stream->capture = nullptr;
  --captures;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  *runnable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return submit(stream, [nodes = runnable->nodes] {
    for (auto& node : nodes) node();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return cudaGraphDestroy(runnable); }
