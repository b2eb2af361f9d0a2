// Small kernels for the simulator's own tests. The first argument names one, and the second plants a fault in it.
#include <cuda_runtime.h>
#include <stdio.h>
#include <string.h>

enum Fault { kNone, kFirst, kSecond, kThird, kFourth };

__device__ __forceinline__ unsigned load_flag(const unsigned* flag, bool acquire) {
  unsigned value;
  if (acquire) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  else asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;\n\tbarrier.cluster.wait.aligned;" ::: "memory");
}

// Each block reverses 64 numbers through shared memory, twice over.
__global__ void __launch_bounds__(64) reverse(const int* in, int* out, int fault) {
  __shared__ int tile[64];
  int at = blockIdx.x * 64 + threadIdx.x, total = 0;
  for (int round = 0; round < 2; ++round) {
    tile[threadIdx.x] = in[at + (fault == kThird)];  // first store
    if (fault != kFirst) __syncthreads();
    total += tile[63 - threadIdx.x + (fault == kFourth)];  // first load
    if (fault != kSecond) __syncthreads();
  }
  out[at] = total / 2;
}

// An inclusive scan within each group of 8 lanes, and one vote.
__global__ void shuffle(const int* in, int* out, int fault) {
  int at = blockIdx.x * 64 + threadIdx.x, value = in[at];
  for (int distance = 1; distance < 8; distance *= 2) {
    int earlier = __shfl_up_sync(~0u, value, distance, 8);
    if (threadIdx.x % 8 >= distance) value += earlier;
  }
  if (fault == kFirst && threadIdx.x % 2) __any_sync(~0u, 1);
  if (fault == kSecond && threadIdx.x < 40) __syncthreads();
  if (fault == kThird && threadIdx.x == 3) __syncthreads();
  int votes = __popc(__ballot_sync(~0u, threadIdx.x % 4 == 0));
  out[at] = value + 1000 * __shfl_xor_sync(~0u, in[at], 1) + 1000000 * votes;
}

// Lanes pass values through shared memory, which takes __syncwarp: a shuffle orders nothing.
__global__ void neighbours(const int* in, int* out, int fault) {
  extern __shared__ __align__(16) int passed[];
  int at = blockIdx.x * 64 + threadIdx.x;
  if (fault != kSecond) passed[threadIdx.x] = in[at];
  fault == kFirst ? (void)__shfl_sync(~0u, 0, 0) : __syncwarp();
  out[at] = passed[threadIdx.x ^ 1];
}

// Each block adds its first number to the total of the blocks before it, which it waits for.
__global__ void chain(const int* in, int* out, int fault) {
  unsigned* flags = (unsigned*)out + 1;
  if (threadIdx.x) return;
  unsigned block = fault == kFirst ? blockIdx.x : atomicAdd(flags + 1, 1);
  while (block && !load_flag(flags + 64 * (block - 1), fault != kSecond && fault != kFourth)) __nanosleep(20);
  if (fault == kFourth) __threadfence();
  out[64 * block] = in[64 * block] + (block ? out[64 * (block - 1)] : 0);
  if (fault == kFourth) __threadfence();
  if (fault == kThird || fault == kFourth) atomicExch(flags + 64 * block, 1);
  else asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flags + 64 * block) : "memory");
}

// Each block reads the numbers of the next in its cluster.
__global__ void __cluster_dims__(4, 1, 1) rotate(const int* in, int* out, int fault) {
  __shared__ int tile[64];
  int at = blockIdx.x * 64 + threadIdx.x;
  if (fault == kThird) cluster_sync();
  tile[threadIdx.x] = in[at];
  if (fault != kFirst && fault != kThird) cluster_sync();
  unsigned remote, local = __cvta_generic_to_shared(tile + threadIdx.x);
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(local), "r"((blockIdx.x + 1) % 4));
  asm volatile("ld.shared::cluster.s32 %0, [%1];" : "=r"(out[at]) : "r"(remote));
  if (fault != kSecond) cluster_sync();
}

// Copies four numbers a thread, as a vector.
__global__ void vectors(const int* in, int* out, int fault) {
  int at = blockIdx.x * 64 + threadIdx.x * 4;
  if (threadIdx.x >= 16) return;
  uint4 four = *(const uint4*)(in + at + (fault == kFirst));
  if (fault == kThird) asm("ld.global.nc.v2.s32 {%0, %1}, [%2+4];" : "=r"(four.x), "=r"(four.y) : "l"(in));
  *(uint4*)(out + at + (fault == kSecond)) = four;
}

// Reverses 64 numbers that are copied to shared memory in the background.
__global__ void fetch(const int* in, int* out, int fault) {
  __shared__ int tile[64];
  int at = blockIdx.x * 64 + threadIdx.x;
  unsigned target = __cvta_generic_to_shared(tile + threadIdx.x);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(in + at) : "memory");
  if (fault != kFirst) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  out[at] = tile[63 - threadIdx.x];
}

// Records the order in which threads reach one point.
__global__ void order(const int*, int* out, int) {
  unsigned place = atomicAdd((unsigned*)out, 1);
  if (place) out[place] = blockIdx.x * 64 + threadIdx.x;
}

int main(int count, char** words) {
  struct { const char* name; void (*kernel)(const int*, int*, int); } kernels[] = {
      {"reverse", reverse}, {"shuffle", shuffle}, {"neighbours", neighbours}, {"chain", chain},
      {"rotate", rotate},   {"vectors", vectors}, {"order", order},           {"fetch", fetch}};
  unsigned fault = 0, blocks = 8, threads = 64, shared = 256;
  if (count > 2) sscanf(words[2], "%u,%u,%u,%u", &fault, &blocks, &threads, &shared);
  int numbers[512], *in, *out;
  for (int at = 0; at < 512; ++at) numbers[at] = at;
  cudaMalloc(&in, sizeof numbers);
  cudaMalloc(&out, sizeof numbers);
  cudaMemcpy(in, numbers, sizeof numbers, cudaMemcpyHostToDevice);
  cudaMemset(out, 0, sizeof numbers);
  cudaLaunchConfig_t config = {blocks, threads, shared};
  for (auto [name, kernel] : kernels)
    if (!strcmp(name, words[1]) && cudaLaunchKernelEx(&config, kernel, in, out, fault)) return 1;
  cudaMemcpy(numbers, out, sizeof numbers, cudaMemcpyDeviceToHost);
  for (int number : numbers) printf("%d\n", number);
}
