// nccl_reducer. Link yoke::nccl.
#pragma once

#ifdef YOKE_BACKEND_HOST
#error "yoke: NCCL needs GPUs. Link yoke::cuda or yoke::mixed."
#endif

#include <yoke/pool/device_pool.hpp>
#include <yoke/transfer/nccl_reducer.hpp>
