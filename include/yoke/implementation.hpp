// The source of yoke::compiled. Without CMake, define YOKE_SEPARATE_COMPILATION everywhere, and add
// one .cpp file whose only line includes this header. The other files then compile only templates.
#pragma once

#ifdef YOKE_DEFINITIONS
#error "yoke: include <yoke/implementation.hpp> before any other header of yoke."
#endif

#define YOKE_IMPLEMENTATION
#include <yoke/yoke.hpp>
