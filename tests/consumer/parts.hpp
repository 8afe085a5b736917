#pragma once

#include <yoke/container/sharded_vector.hpp>

void fill_with_squares(yoke::pool_base& pool, yoke::sharded_vector<int>& x);
int sum(yoke::pool_base& pool, const yoke::sharded_vector<int>& x);
