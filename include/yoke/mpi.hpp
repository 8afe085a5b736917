// yoke::cluster and its algorithms. Link yoke::mpi beside a backend.
#pragma once

#include <yoke/cluster/algorithms.hpp>
#include <yoke/cluster/cluster.hpp>
#include <yoke/cluster/collectives.hpp>
#include <yoke/pool/device_pool.hpp>
