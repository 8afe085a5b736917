// Says which of a program's device code the driver runs, in the current environment. It is built
// for the same architectures as the bundle's other programs.
//
// Usage: probe [native|ptx|count|race]
// It prints one line. If there is no GPU, or some card would not run the kind of code that is
// asked for, that line is the reason and the exit status is 77. `count` prints the number of GPUs.
// `race` also runs a kernel with a race, which compute-sanitizer must find.
#include "../vrig/vrig.h"

#include <cuda_runtime.h>

#include <cstdlib>
#include <iostream>
#include <set>
#include <string>

// The sanitizer's parts choose kernels by this namespace.
namespace yoke {

__global__ void race_on_purpose() {
  __shared__ volatile unsigned last;
  last = threadIdx.x;
  if (last == blockDim.x) __trap();
}

} // namespace yoke

namespace {

constexpr int ptx_architecture = 75;

__global__ void empty_kernel() {}

[[noreturn]] void refuse(const std::string& reason) {
  std::cout << reason << '\n';
  std::exit(77);
}

/// Returns true if the program holds machine code for `architecture`. A build for sm_75 holds both
/// kinds of code under one number, so CUDA's attributes alone cannot tell.
bool has_machine_code(int architecture) {
  const std::string all = " " YOKE_NATIVE_ARCHITECTURES " ";
  return all.find(" " + std::to_string(architecture) + " ") != std::string::npos;
}

bool is_native(const cudaFuncAttributes& code) {
  const char* const variable = std::getenv("CUDA_FORCE_PTX_JIT");
  const bool is_forced = variable != nullptr && std::string(variable) == "1";
  if (vrig_set != nullptr) return false;
  if (code.ptxVersion != ptx_architecture) return true;
  return has_machine_code(ptx_architecture) && code.binaryVersion == ptx_architecture && !is_forced;
}

} // namespace

int main(int argc, char** argv) {
  const std::string wanted = argc > 1 ? argv[1] : "";
  int gpus = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&gpus); status != cudaSuccess || gpus == 0)
    refuse(std::string("there is no usable GPU: ") + cudaGetErrorString(status));
  if (wanted == "count") {
    std::cout << gpus << '\n';
    return 0;
  }
  if (wanted == "race") {
    yoke::race_on_purpose<<<1, 128>>>();
    if (const cudaError_t status = cudaDeviceSynchronize(); status != cudaSuccess)
      refuse(std::string("the kernel with a race did not run: ") + cudaGetErrorString(status));
  }
  if (vrig_set != nullptr && wanted == "native") refuse("the virtual rig runs only PTX");

  std::set<std::string> kinds;
  for (int ordinal = 0; ordinal < gpus; ++ordinal) {
    const std::string gpu = "GPU " + std::to_string(ordinal);
    cudaFuncAttributes code{};
    cudaError_t status = cudaSetDevice(ordinal);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&code, empty_kernel);
    if (status != cudaSuccess)
      refuse(gpu + " cannot run the bundle (CUDA_VISIBLE_DEVICES can hide it): " +
             cudaGetErrorString(status));
    const std::string card = "sm_" + std::to_string(code.binaryVersion);
    if (wanted == "native" && !is_native(code))
      refuse("the bundle holds no native code for " + gpu + ", which is " + card);
    if (wanted == "ptx" && is_native(code)) refuse(gpu + " ran native code in place of the PTX");
    kinds.insert(is_native(code)
                     ? "native " + card
                     : "compute_" + std::to_string(code.ptxVersion) + " PTX on " + card);
  }
  std::string line;
  for (const std::string& kind : kinds)
    line += (line.empty() ? "" : ", ") + kind;
  std::cout << line << (vrig_set != nullptr ? ", virtual rig\n" : "\n");
}
