// For faster builds: define YOKE_SEPARATE_COMPILATION everywhere, and make one .cpp file whose only
// line includes this header. The rest of the program then compiles only yoke's templates.
#pragma once

#ifdef YOKE_DEFINITIONS
#error "yoke: include <yoke/implementation.hpp> before any other header of yoke."
#endif

#define YOKE_IMPLEMENTATION
#include <yoke/yoke.hpp>
