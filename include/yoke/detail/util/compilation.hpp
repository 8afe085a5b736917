// Where the definitions of functions that are not templates are compiled.
//
// By default they are inline, in every file. With YOKE_SEPARATE_COMPILATION only the file that
// includes <yoke/implementation.hpp> has them, and nvcc's device pass never needs them. The engine
// is left out whole, by start.hpp. Other such functions stand under YOKE_DEFINITIONS at the foot of
// their headers.
#pragma once

#include <yoke/version.hpp>

#if defined(__CUDA_ARCH__) || (defined(YOKE_SEPARATE_COMPILATION) && !defined(YOKE_IMPLEMENTATION))
#define YOKE_DEFINITIONS 0
#else
#define YOKE_DEFINITIONS 1
#endif

#ifdef YOKE_IMPLEMENTATION
#define YOKE_INLINE
#else
#define YOKE_INLINE inline
#endif

// Whatever -fvisibility says, a process has one of each YOKE_PER_PROCESS variable or type, and each
// shared library has its own of each YOKE_PER_LIBRARY variable or function.
#if defined(__GNUC__) && !defined(_WIN32)
#define YOKE_PER_PROCESS __attribute__((visibility("default")))
#define YOKE_PER_LIBRARY __attribute__((visibility("hidden")))
#else
#define YOKE_PER_PROCESS
#define YOKE_PER_LIBRARY
#endif
