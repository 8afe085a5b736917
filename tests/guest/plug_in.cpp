// A shared library that is built with -fvisibility=hidden, and has its own copy of yoke.
#include <yoke/yoke.hpp>

[[gnu::visibility("default")]] void call_from_plug_in(yoke::pool_base& pool) { pool.wait(); }
