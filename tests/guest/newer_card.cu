// A shared library whose code needs a newer card than the rig has. Loading it must change nothing.
#include <yoke/pool/device_pool.hpp>
