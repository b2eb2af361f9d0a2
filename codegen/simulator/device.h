// CUDA's device vocabulary for a C++ compiler. It includes no standard header, to keep each build quick.
#pragma once
#include "threads.h"

#define __global__
#define __device__
#define __host__
#define __align__(bytes) alignas(bytes)
#ifdef __SANITIZE_THREAD__  // A race is then reported at the kernel's line, and not at a helper's.
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
static constexpr const dim3 &threadIdx = simt::position.thread, &blockIdx = simt::position.block;
static constexpr const dim3 &blockDim = simt::position.block_size, &gridDim = simt::position.grid_size;

namespace simt {

// The low bits of a register, as another type.
template <class To, class From>
inline To bits(From from) {
  union {
    uint64_t all;
    From from;
    To to;
  } both = {0};
  both.from = from;
  return both.to;
}

// A load into a wider register extends as the loaded type does.
template <class Register, class T>
inline void put(Register& to, T value) {
  if constexpr (T(0.5) == T(0)) to = bits<Register>(int64_t(value));
  else to = bits<Register>(value);
}

template <class T>
__forceinline__ T* aligned(const volatile void* address, size_t bytes) {
  if (uintptr_t(address) % bytes)
    fail("misaligned access of %zu bytes, %zu past a boundary", bytes, uintptr_t(address) % bytes);
  return (T*)address;
}

template <class T>
__forceinline__ T atomic_load(const T* address, Order order) {
  T value;
  begin_atomic(address, sizeof(T), kLoad, order);
  copy_unwatched(&value, address, sizeof(T));
  return value;
}

template <class T>
__forceinline__ void atomic_store(T* address, T value, Order order) {
  begin_atomic(address, sizeof(T), kStore, order);
  copy_unwatched(address, &value, sizeof(T));
}

template <class T, class Change>
__forceinline__ T atomic_update(T* address, Order order, Change change) {
  T old;
  begin_atomic(address, sizeof(T), kUpdate, order);
  copy_unwatched(&old, address, sizeof(T));
  T changed = change(old);
  copy_unwatched(address, &changed, sizeof(T));
  return old;
}

// The target is poisoned until the thread waits. Both ends are touched here, where the sanitizers watch.
__forceinline__ void start_copy(void* to, const void* from, size_t bytes) {
  auto* target = aligned<volatile unsigned>(to, bytes);
  auto* source = aligned<volatile unsigned>(from, bytes);
  for (size_t word = 0; word < bytes / 4; ++word) target[word] = source[word] | ~0u;
  queue_copy(to, from, bytes);
}

inline float flush(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x; }

}  // namespace simt

// Copying a vector is one access on a GPU, which must be aligned.
#define SIMT_VECTOR(name, T, count, ...)                                                \
  struct alignas(sizeof(T) * count) name {                                              \
    T __VA_ARGS__;                                                                      \
    __forceinline__ name& operator=(const name& from) {                                 \
      struct Raw {                                                                      \
        T values[count];                                                                \
      };                                                                                \
      *simt::aligned<Raw>(this, sizeof(Raw)) = *simt::aligned<Raw>(&from, sizeof(Raw)); \
      return *this;                                                                     \
    }                                                                                   \
    __forceinline__ name(const name& from) { *this = from; }                            \
    name() = default;                                                                   \
    template <class... Values>                                                          \
    static name of(Values... values) {                                                  \
      T all[] = {(T)values...};                                                         \
      name made;                                                                        \
      __builtin_memcpy((void*)&made, all, sizeof all);                                  \
      return made;                                                                      \
    }                                                                                   \
  };                                                                                    \
  template <class... Values>                                                            \
  name make_##name(Values... values) {                                                  \
    return name::of(values...);                                                         \
  }
SIMT_VECTOR(uint2, unsigned, 2, x, y)
SIMT_VECTOR(uint4, unsigned, 4, x, y, z, w)

#define SIMT_LINE int line = __builtin_LINE()
#define SIMT_SHUFFLE(name, kind)                                                                               \
  template <class T>                                                                                           \
  T name(unsigned mask, T value, unsigned argument, unsigned width = 32, SIMT_LINE) {                          \
    return simt::bits<T>(simt::shuffle(simt::kind, mask, simt::bits<uint64_t>(value), argument, width, line)); \
  }
SIMT_SHUFFLE(__shfl_sync, kIndex)
SIMT_SHUFFLE(__shfl_up_sync, kUp)
SIMT_SHUFFLE(__shfl_xor_sync, kButterfly)
inline unsigned __ballot_sync(unsigned mask, int vote, SIMT_LINE) {
  return meet_warp(simt::kBallot, mask, vote, 0, line);
}
inline int __any_sync(unsigned mask, int vote, SIMT_LINE) { return __ballot_sync(mask, !!vote, line) != 0; }
inline void __syncwarp(unsigned mask = ~0u, SIMT_LINE) { meet_warp(simt::kSyncWarp, mask, 0, 0, line); }
inline void __syncthreads(SIMT_LINE) { simt::meet_block(false, line); }
inline int __syncthreads_or(int vote, SIMT_LINE) { return simt::meet_block(vote, line) != 0; }
inline void __threadfence() { simt::fence(); }
inline void __nanosleep(unsigned) { simt::pause(); }
inline size_t __cvta_generic_to_shared(const void* address) { return simt::to_shared(address); }
inline size_t __cvta_generic_to_global(const void* address) { return (size_t)address; }
inline void* __cvta_global_to_generic(size_t address) { return (void*)address; }

#define SIMT_ATOMIC(name, result)                                                                         \
  template <class T, class Value>                                                                         \
  __forceinline__ T name(T* address, Value given) {                                                       \
    return simt::atomic_update(address, simt::kRelaxed, [value = T(given)](T old) { return T(result); }); \
  }
SIMT_ATOMIC(atomicAdd, old + value)
SIMT_ATOMIC(atomicExch, value)

#define SIMT_UNARY(name)         \
  float name##f(float) noexcept; \
  double name(double) noexcept;
#define SIMT_BINARY(name)               \
  float name##f(float, float) noexcept; \
  double name(double, double) noexcept;
extern "C" {
SIMT_UNARY(exp)
SIMT_UNARY(exp2)
SIMT_UNARY(expm1)
SIMT_UNARY(log)
SIMT_UNARY(log1p)
SIMT_UNARY(sqrt)
SIMT_UNARY(sin)
SIMT_UNARY(cos)
SIMT_UNARY(tanh)
SIMT_UNARY(fabs)
SIMT_UNARY(floor)
SIMT_BINARY(pow)
SIMT_BINARY(fmod)
SIMT_BINARY(fmax)
SIMT_BINARY(fmin)
SIMT_BINARY(atan2)
float fmaf(float, float, float) noexcept;
}
#define rsqrtf(x) (1 / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
#define SIMT_ROUNDED(name, sign)                                     \
  inline float __f##name##_rn(float x, float y) { return x sign y; } \
  inline double __d##name##_rn(double x, double y) { return x sign y; }
SIMT_ROUNDED(sub, -)
SIMT_ROUNDED(mul, *)
template <class A, class B>
auto max(A a, B b) {
  return a < b || a != a ? b : a;
}
template <class A, class B>
auto min(A a, B b) {
  return b < a || a != a ? b : a;
}

#define SIMT_BITS(name, To, From) \
  inline To name(From value) { return __builtin_bit_cast(To, value); }
SIMT_BITS(__float_as_uint, unsigned, float)
SIMT_BITS(__uint_as_float, float, unsigned)
SIMT_BITS(__double_as_longlong, long long, double)
SIMT_BITS(__longlong_as_double, double, long long)
inline int __popc(unsigned x) { return __builtin_popcount(x); }
