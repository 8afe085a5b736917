// How the rig learns of a program's large calls of memcpy and memmove.
#pragma once

#include <cstddef>

namespace vrig::clock {

/// Runs before the copy and may block. Returns whether the bytes are to be copied. The clock's
/// library exports a variable of this type, `vrig_copy_hook`, which is null until the rig sets it.
using CopyHook = bool (*)(const void* to, const void* from, std::size_t bytes);

} // namespace vrig::clock
