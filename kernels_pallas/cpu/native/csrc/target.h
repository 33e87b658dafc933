// What a file needs in order to compile the vector kernels (the .inc files) for one instruction set.
//
// Every header is included here, before the target changes. Otherwise the linker could keep a library function that
// was compiled for AVX-512, and call it on a CPU that has none.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels.h"
#include "memory.h"
#include "read_ahead.h"
#include "thread_pool.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 32)
