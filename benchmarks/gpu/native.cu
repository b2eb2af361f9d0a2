// The peers that are written in CUDA: the linear recurrence by CUB, and the device's bare rate of exps.
#include <cuda_bf16.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/iterator/transform_output_iterator.h>

#include <cub/device/device_scan.cuh>

struct Merge {
  __host__ __device__ float2 operator()(float2 left, float2 right) const {
    return {left.x * right.x, left.y * right.x + right.y};
  }
};

// A gain of 0 at the start of each row makes all rows one flat scan. The length is a power of two.
template <class T>
struct Load {
  const T *a, *b;
  int length;
  __host__ __device__ float2 operator()(int at) const { return {at & (length - 1) ? float(a[at]) : 0.f, float(b[at])}; }
};

template <class T>
struct Keep {
  __host__ __device__ T operator()(float2 state) const { return T(state.y); }
};

template <class T>
static int recurrence(const T *a, const T *b, T *h, int count, int length, void *scratch, size_t bytes,
                      cudaStream_t stream) {
  auto steps = thrust::make_transform_iterator(thrust::make_counting_iterator(0), Load<T>{a, b, length});
  auto states = thrust::make_transform_output_iterator(h, Keep<T>{});
  return cub::DeviceScan::InclusiveScan(scratch, bytes, steps, states, Merge{}, count, stream);
}

#define EXPORT(name, T)                                                                              \
  extern "C" int name(const T *a, const T *b, T *h, int count, int length, void *scratch, size_t bytes, \
                      cudaStream_t stream) {                                                         \
    return recurrence(a, b, h, count, length, scratch, bytes, stream);                               \
  }
EXPORT(recurrence_float32, float)
EXPORT(recurrence_bfloat16, __nv_bfloat16)

constexpr int THREADS = 256, CHAINS = 8, DEPTH = 32;

__global__ void only_exps(float *sink) {
  float sum = 0;
#pragma unroll
  for (int chain = 0; chain < CHAINS; ++chain) {
    float value = threadIdx.x + chain;
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(-value));
    sum += value;
  }
  if (sum < 0) *sink = sum;  // Never, but the compiler cannot know.
}

extern "C" int exponentials(float *sink, int64_t count, cudaStream_t stream) {
  constexpr int each = THREADS * CHAINS * DEPTH;
  only_exps<<<(count + each - 1) / each, THREADS, 0, stream>>>(sink);
  return cudaGetLastError();
}
