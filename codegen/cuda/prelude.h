#ifndef SCANFOLD_DEVICE_FUNCTIONS
#define SCANFOLD_DEVICE_FUNCTIONS
#define SF_INLINE __device__ __forceinline__
#define SF_INFINITY __uint_as_float(0x7f800000u)
#define SF_NAN __uint_as_float(0x7fc00000u)

// Memory. A vector is a run of `N` elements, kept in 32-bit words from `words[at]` on.

template <class T> SF_INLINE T sf_load(const T* data, long long offset, bool wanted) {
  return wanted ? data[offset] : T(0);
}

template <class T> SF_INLINE void sf_store(T* data, long long offset, T value, bool wanted) {
  if (wanted) data[offset] = value;
}

// Hides where an offset comes from, so that those which follow from it are not all kept in registers round a loop.
SF_INLINE long long sf_afresh(long long offset) {
  asm volatile("mov.b64 %0, %0;" : "+l"(offset));
  return offset;
}

// A walk along a stride goes by addresses, since an offset would have to be scaled and added at each step.
template <class T> SF_INLINE long long sf_address(T* data, long long offset) { return __cvta_generic_to_global(data + offset); }
template <class T> SF_INLINE T* sf_at(T*, long long address) { return (T*)__cvta_global_to_generic(address); }

template <class T> SF_INLINE bool sf_is_aligned(const T* data, long long offset, int bytes) {
  return ((unsigned)(unsigned long long)data + (unsigned)offset * (unsigned)sizeof(T)) % (unsigned)bytes == 0;
}

template <class T> SF_INLINE T sf_element(const unsigned* words, int index) {
  if constexpr (sizeof(T) < 4) {
    return (T)(words[index * sizeof(T) / 4] >> (index * sizeof(T) % 4 * 8));
  } else if constexpr (sizeof(T) == 4) {
    if constexpr (T(0.5) == T(0)) return (T)words[index];
    else return __uint_as_float(words[index]);
  } else {
    long long bits = (long long)((unsigned long long)words[2 * index + 1] << 32 | words[2 * index]);
    if constexpr (T(0.5) == T(0)) return (T)bits;
    else return __longlong_as_double(bits);
  }
}

// Elements that share a word must be set in order.
template <class T> SF_INLINE void sf_set_element(unsigned* words, int index, T value) {
  if constexpr (sizeof(T) < 4) {
    unsigned shift = index * sizeof(T) % 4 * 8, bits = (unsigned)value & ((1u << 8 * sizeof(T)) - 1);
    words[index * sizeof(T) / 4] = shift ? words[index * sizeof(T) / 4] | bits << shift : bits;
  } else if constexpr (sizeof(T) == 4) {
    if constexpr (T(0.5) == T(0)) words[index] = (unsigned)value;
    else words[index] = __float_as_uint(value);
  } else {
    unsigned long long bits;
    if constexpr (T(0.5) == T(0)) bits = (unsigned long long)value;
    else bits = (unsigned long long)__double_as_longlong(value);
    words[2 * index] = (unsigned)bits, words[2 * index + 1] = (unsigned)(bits >> 32);
  }
}

template <int N, class T> SF_INLINE void sf_load_vector(unsigned* words, int at, const T* data, long long offset, bool wanted) {
  if constexpr (N * sizeof(T) == 16) {
    uint4 vector = wanted ? *(const uint4*)(data + offset) : make_uint4(0, 0, 0, 0);
    words[at] = vector.x, words[at + 1] = vector.y, words[at + 2] = vector.z, words[at + 3] = vector.w;
  } else if constexpr (N * sizeof(T) == 8) {
    uint2 vector = wanted ? *(const uint2*)(data + offset) : make_uint2(0, 0);
    words[at] = vector.x, words[at + 1] = vector.y;
  } else {
    words[at] = wanted ? *(const unsigned*)(data + offset) : 0;
  }
}

template <int N, class T> SF_INLINE void sf_share_vector(const unsigned* words, int at, T* data, int offset, bool wanted) {
  if (!wanted) return;
  if constexpr (N * sizeof(T) == 16) *(uint4*)(data + offset) = make_uint4(words[at], words[at + 1], words[at + 2], words[at + 3]);
  else if constexpr (N * sizeof(T) == 8) *(uint2*)(data + offset) = make_uint2(words[at], words[at + 1]);
  else *(unsigned*)(data + offset) = words[at];
}

// In PTX, since the compiler would split a plain store to share code with the ragged one.
template <int N, class T> SF_INLINE void sf_store_vector(const unsigned* words, int at, T* data, long long offset, bool wanted) {
  if (!wanted) return;
  if constexpr (N * sizeof(T) == 16) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" : : "l"(data + offset), "r"(words[at]), "r"(words[at + 1]), "r"(words[at + 2]), "r"(words[at + 3]) : "memory");
  } else if constexpr (N * sizeof(T) == 8) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" : : "l"(data + offset), "r"(words[at]), "r"(words[at + 1]) : "memory");
  } else {
    asm volatile("st.global.u32 [%0], %1;" : : "l"(data + offset), "r"(words[at]) : "memory");
  }
}

// For a vector that is misaligned, or of which only the elements from `low` and below `high` exist.
template <int N, class T> SF_INLINE void sf_load_ragged(unsigned* words, int at, const T* data, long long offset, int low, int high) {
#pragma unroll
  for (int i = 0; i < N; ++i) sf_set_element<T>(words + at, i, sf_load(data, offset + i, low <= i && i < high));
}

template <int N, class T> SF_INLINE void sf_store_ragged(const unsigned* words, int at, T* data, long long offset, int low, int high) {
#pragma unroll
  for (int i = 0; i < N; ++i) sf_store(data, offset + i, sf_element<T>(words + at, i), low <= i && i < high);
}

// Starts copying a vector to shared memory. It is there after `sf_await_fetches`.
template <int N, class T> SF_INLINE void sf_fetch_vector(T* shelf, int at, const T* data, long long offset, bool wanted) {
  if (!wanted) return;
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  unsigned target = (unsigned)__cvta_generic_to_shared(shelf + at);
  if constexpr (N * sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(target), "l"(data + offset) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" : : "r"(target), "l"(data + offset), "n"(N * sizeof(T)) : "memory");
  }
#else
  unsigned words[4];
  sf_load_vector<N>(words, 0, data, offset, true);
  sf_share_vector<N>(words, 0, shelf, at, true);
#endif
}

template <int N, class T> SF_INLINE void sf_fetch_ragged(T* shelf, int at, const T* data, long long offset, int low, int high) {
  unsigned words[4];
  sf_load_ragged<N>(words, 0, data, offset, low, high);
  sf_share_vector<N>(words, 0, shelf, at, true);
}

SF_INLINE void sf_await_fetches() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

template <class T> SF_INLINE void sf_prefetch(const T* data, long long offset, bool wanted) {
  if (wanted) asm volatile("prefetch.global.L2 [%0];" : : "l"(data + offset));
}

// Changes nothing, but hides where a number comes from, so that tests of it are not kept in registers for later. And
// without it ptxas fuses an integer clamp with a test of its result, which CUDA 13.0 gets wrong for sm_90:
// `max(min(x, 8), 0) == 8` comes out as `x <= 8`.
SF_INLINE int sf_unfused(int x) {
  asm("lop3.b32 %0, %0, 0, 0, 0xF0;" : "+r"(x));
  return x;
}

// Half precision, which is `unsigned short` in memory.

SF_INLINE float sf_from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }

SF_INLINE float sf_from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
SF_INLINE unsigned sf_pack_bfloat16(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

SF_INLINE unsigned sf_pack_float16(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

SF_INLINE float sf_maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

SF_INLINE float sf_minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#else
SF_INLINE unsigned sf_round_bfloat16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

SF_INLINE unsigned sf_round_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

SF_INLINE unsigned sf_pack_bfloat16(float low, float high) { return sf_round_bfloat16(low) | sf_round_bfloat16(high) << 16; }
SF_INLINE unsigned sf_pack_float16(float low, float high) { return sf_round_float16(low) | sf_round_float16(high) << 16; }
SF_INLINE float sf_maximum(float a, float b) { return a > b || a != a ? a : b; }
SF_INLINE float sf_minimum(float a, float b) { return a < b || a != a ? a : b; }
#endif

// Float32 functions.

// Within 2 ulp.
SF_INLINE float sf_exp2(float x) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same in one instruction, with 0 for a result below 1.2e-38.
SF_INLINE float sf_flushed_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp. Quotients with one divisor share its reciprocal.
SF_INLINE float sf_quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within 5 ulp and a rounding of x. Squaring reaches the subnormal results in fewer instructions than a test would.
SF_INLINE float sf_exp(float x) {
  float root = sf_flushed_exp2(x * 0.72134752f);
  return root * root;
}

// Within 4e-7 from 0.5 to 2, and elsewhere within 3 ulp.
SF_INLINE float sf_rough_log(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x * 0.69314718f;
}

SF_INLINE float sf_sigmoid(float x) {
  float y = 1.0f + sf_flushed_exp2(x * -1.44269504f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

// The polynomial is log1p(e) / e on [0, 1], within 3e-8.
SF_INLINE float sf_softplus(float x) {
  float e = sf_exp(-fabsf(x)), p = 0.0053648106f;
  p = fmaf(p, e, -0.03006574f), p = fmaf(p, e, 0.079204455f), p = fmaf(p, e, -0.13753796f);
  p = fmaf(p, e, 0.19153652f), p = fmaf(p, e, -0.24857163f), p = fmaf(p, e, 0.33321324f);
  p = fmaf(p, e, -0.49999648f), p = fmaf(p, e, 1.0f);
  return fmaf(p, e, fmaxf(x, 0.0f));
}

// Between blocks. A message has 64 bits and is never 0, so reading one needs no flag and no fence.

template <class T> SF_INLINE unsigned long long sf_message(T value) {
  if constexpr (sizeof(T) == 8) {
    unsigned long long bits = ~(unsigned long long)__double_as_longlong(value);
    return bits ? bits : 1;  // One NaN stands for another.
  } else {
    unsigned word;
    sf_set_element(&word, 0, value);
    return 1ull << 32 | word;
  }
}

template <class T> SF_INLINE T sf_content(unsigned long long message) {
  unsigned word = (unsigned)message;
  if constexpr (sizeof(T) == 8) return __longlong_as_double((long long)~message);
  else return sf_element<T>(&word, 0);
}

SF_INLINE void sf_post(unsigned long long* messages, long long at, unsigned long long message) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" : : "l"(messages + at), "l"(message) : "memory");
}

// Reads a message unless it is at hand.
SF_INLINE unsigned long long sf_poll(const unsigned long long* messages, long long at, unsigned long long message) {
  if (!message) asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(message) : "l"(messages + at) : "memory");
  return message;
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
// Orders all memory, which waits for the device's cache.
SF_INLINE void sf_cluster_sync() { asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait;" : : : "memory"); }

// Orders no memory.
SF_INLINE void sf_cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" : : : "memory"); }

// Orders what each block wrote to its own shared memory.
SF_INLINE void sf_cluster_share() {
#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208
  sf_cluster_sync();
#else
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" : : : "memory");
  sf_cluster_meet();
#endif
}

template <class T> SF_INLINE T sf_load_from_block(const T* data, int offset, int rank) {
  unsigned long long address;
  asm("mapa.u64 %0, %1, %2;" : "=l"(address) : "l"(data + offset), "r"(rank));
  return *(const T*)address;
}
#endif
#endif
