// Turns logits into the cumulative distribution that a sampler searches, with two emitted modules:
// first on a stream, and then as a CUDA graph that is replayed twice.
//
//   scanfold emit scanfold.ops:softmax --shape x=4x1000 --target sm_90 -o modules
//   scanfold emit scanfold.ops:cumsum --shape x=4x1000 --target sm_90 -o modules
//   nvcc -arch=sm_90 -Imodules main.cc modules/softmax.cu modules/cumsum.cu -o distribution && ./distribution
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cumsum.h"
#include "softmax.h"

namespace {

constexpr int64_t kRows = 4, kTokens = 1000;
constexpr size_t kBytes = kRows * kTokens * sizeof(float);

// Every module reports its own codes and CUDA's alike.
void check(int code) {
  if (code == 0) return;
  std::fprintf(stderr, "error: %s\n", softmax_error_string(code));
  std::exit(1);
}

double worst_error(const std::vector<float>& logits, const std::vector<float>& distribution) {
  double worst = 0;
  for (int64_t start = 0; start < kRows * kTokens; start += kTokens) {
    double total = 0, running = 0;
    for (int64_t at = start; at < start + kTokens; ++at) total += std::exp(double(logits[at]));
    for (int64_t at = start; at < start + kTokens; ++at) {
      running += std::exp(double(logits[at])) / total;
      double error = std::abs(distribution[at] - running);
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  return worst;
}

}  // namespace

int main() {
  std::vector<float> host_logits(kRows * kTokens);
  for (size_t at = 0; at < host_logits.size(); ++at) host_logits[at] = 4 * std::sin(float(at));

  // The modules allocate nothing. Launches on one stream run in turn, so they can share a workspace.
  const softmax_shape softmax_size = {kRows, kTokens};
  const cumsum_shape cumsum_size = {kRows, kTokens};
  const size_t workspace_bytes = std::max(softmax_workspace_bytes(&softmax_size), cumsum_workspace_bytes(&cumsum_size));
  float *logits, *probabilities, *distribution;
  void* workspace;
  cudaStream_t stream;
  for (float** array : {&logits, &probabilities, &distribution}) check(cudaMalloc(array, kBytes));
  check(cudaMalloc(&workspace, workspace_bytes));
  check(cudaStreamCreate(&stream));
  check(cudaMemcpyAsync(logits, host_logits.data(), kBytes, cudaMemcpyHostToDevice, stream));

  auto launch = [&] {
    check(softmax_launch(logits, probabilities, &softmax_size, nullptr, workspace, workspace_bytes, stream));
    check(cumsum_launch(probabilities, distribution, &cumsum_size, nullptr, workspace, workspace_bytes, stream));
  };
  auto take_result = [&] {
    std::vector<float> result(kRows * kTokens);
    check(cudaMemcpyAsync(result.data(), distribution, kBytes, cudaMemcpyDeviceToHost, stream));
    check(cudaMemsetAsync(distribution, 0, kBytes, stream));
    check(cudaStreamSynchronize(stream));
    return result;
  };

  launch();
  const std::vector<float> direct = take_result();
  const double error = worst_error(host_logits, direct);
  std::printf("on a stream: the largest error is %.1e\n", error);

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  launch();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&replay, graph, 0));
  bool right = error < 1e-5;
  for (int round = 1; round <= 2; ++round) {
    check(cudaGraphLaunch(replay, stream));
    const bool same = take_result() == direct;
    std::printf("replay %d: %s\n", round, same ? "the same bits" : "OTHER BITS");
    right = right && same;
  }

  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
  for (void* memory : {(void*)logits, (void*)probabilities, (void*)distribution, workspace}) check(cudaFree(memory));
  return right ? 0 : 1;
}
