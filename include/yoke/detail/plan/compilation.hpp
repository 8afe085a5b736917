// Where the definitions of functions that are not templates are compiled.
//
// They stand at the foot of their headers, under YOKE_DEFINITIONS. By default they are inline, in
// every file. With YOKE_SEPARATE_COMPILATION only the file that includes <yoke/implementation.hpp>
// has them. nvcc's device pass never needs them.
#pragma once

#include <yoke/version.hpp> // Every header includes this one, and so defines the version.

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

// An inline function costs compile time even in a file that never calls it, since the templates
// that it uses are instantiated. So large functions that few files need are declared with
// YOKE_ON_DEMAND and defined with YOKE_INLINE_ON_DEMAND, which make them templates themselves. That
// helps only if all of their callers are templates too. The name of such a class is followed by
// YOKE_ON_DEMAND_ARGUMENTS.
#if defined(YOKE_SEPARATE_COMPILATION) || defined(YOKE_IMPLEMENTATION)
#define YOKE_ON_DEMAND
#define YOKE_INLINE_ON_DEMAND
#define YOKE_ON_DEMAND_ARGUMENTS
#else
#define YOKE_ON_DEMAND template <class OnDemand = void>
#define YOKE_INLINE_ON_DEMAND template <class OnDemand>
#define YOKE_ON_DEMAND_ARGUMENTS <OnDemand>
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
