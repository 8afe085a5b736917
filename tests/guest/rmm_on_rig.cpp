// librmm.so has a CUDA runtime linked into it, which the rig cannot stand in for. RMM's pool is in
// its headers but for these two functions, so a program that defines them itself runs on the rig.
#include <rmm/cuda_device.hpp>

#include <cuda_runtime_api.h>

rmm::cuda_device_id rmm::get_current_cuda_device() {
  int ordinal = -1;
  cudaGetDevice(&ordinal);
  return cuda_device_id{ordinal};
}

int rmm::get_num_cuda_devices() {
  int count = 0;
  cudaGetDeviceCount(&count);
  return count;
}
