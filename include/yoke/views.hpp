// Views: ranges that are made of other ranges, own no elements and copy nothing.
#pragma once

#include <yoke/views/neighbourhoods.hpp>
#include <yoke/views/repeat.hpp>
#include <yoke/views/slice.hpp>
#include <yoke/views/transform.hpp>
#include <yoke/views/whole.hpp>
#include <yoke/views/zip.hpp>
