// CUDA's built-in names for g++. It holds only what the kernels use, so a new one fails to compile.
#pragma once

#include "kernel_interface.h"

static RunningThread *running_thread;

#define __device__
#define __forceinline__ inline
#define threadIdx (running_thread->thread)
#define blockIdx (running_thread->block)
#define blockDim (running_thread->block_size)
#define gridDim (running_thread->grid_size)

// UBSan checks this alignment on every access, as a card does.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
static inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
  return {x, y, z, w};
}
static inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

extern "C" {
float expf(float), exp2f(float), logf(float), log1pf(float), tanhf(float), fabsf(float);
float fmaxf(float, float), sqrtf(float);
double sqrt(double);
}

static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// kernel_compiler.py turns each inline PTX instruction into a call of the same name.
static inline float ptx_cvt_f32_f16(unsigned short bits) {
  return __builtin_ia32_vcvtph2ps((short __attribute__((vector_size(16)))){(short)bits})[0];
}
static inline unsigned short ptx_cvt_rn_f16_f32(float value) {
  return __builtin_ia32_vcvtps2ph((float __attribute__((vector_size(16)))){value}, 0)[0];
}
static inline float ptx_ex2_approx_ftz_f32(float exponent) {
  return exponent < -126.0f ? 0.0f : exp2f(exponent);
}
static inline float ptx_rcp_approx_ftz_f32(float value) {
  return fabsf(value) > 0x1p126f ? 0.0f / value : 1.0f / value;
}

// Threads switch only where they meet, so plain memory is already atomic and ordered.
static inline void __threadfence() {}
static inline unsigned atomicAdd(unsigned *counter, unsigned step) {
  unsigned before = *counter;
  *counter = before + step;
  return before;
}

// The line tells apart threads that wait at different barriers.
static inline void __syncthreads(int site = __builtin_LINE()) {
  running_thread->barrier(site, false);
}
static inline int __syncthreads_or(int flag, int site = __builtin_LINE()) {
  return running_thread->barrier(site, flag != 0);
}

template <typename T>
static inline T __shfl_xor_sync(unsigned mask, T value, int distance, int site = __builtin_LINE()) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves 4 or 8 bytes");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  unsigned partner = (threadIdx.x ^ distance) % SIM_WARP_SIZE;
  __builtin_memcpy(&value, running_thread->exchange(site, mask, bits) + partner, sizeof(T));
  return value;
}

static inline unsigned __ballot_sync(unsigned mask, int flag, int site = __builtin_LINE()) {
  const unsigned long long *flags = running_thread->exchange(site, mask, flag != 0);
  unsigned raised = 0;
  for (int lane = 0; lane < SIM_WARP_SIZE; lane++) {
    raised |= (unsigned)flags[lane] << lane;
  }
  return raised;
}

template <typename T> static inline void claim_shared(T &memory) {
  static_assert(sizeof(T) <= SIM_MAX_SHARED_BYTES, "too much shared memory");
  running_thread->claim_shared(&memory, sizeof(T));
}

template <typename... Parameters>
static void call_kernel(void (*kernel)(Parameters...), void *const *values) {
  struct InOrder { // braces evaluate their items from left to right, which a plain call need not
    InOrder(void (*kernel)(Parameters...), const Parameters &...items) { kernel(items...); }
  };
  InOrder{kernel, *static_cast<const Parameters *>(*values++)...};
}

template <auto kernel, typename... Parameters>
static constexpr KernelEntry describe_kernel(void (*)(Parameters...), unsigned max_threads) {
  static_assert((sizeof(Parameters) + ... + 0) <= SIM_MAX_PARAMETER_BYTES, "parameters too large");
  return {[](void *const *values) { call_kernel(kernel, values); },
          &running_thread,
          max_threads,
          sizeof...(Parameters),
          {sizeof(Parameters)...}};
}
