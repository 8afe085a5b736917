#pragma once

#include <yoke/detail/device/cpu_backend.hpp>
#include <yoke/detail/device/gpu_backend.hpp>
#include <yoke/plan/device_info.hpp>

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

namespace yoke::detail {
inline namespace YOKE_ABI {

inline std::optional<std::string> environment(const char* name) {
  const char* const value = std::getenv(name); // NOLINT(concurrency-mt-unsafe): nothing sets it.
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

struct visible_gpus {
  std::vector<device_info> gpus;
  std::string why_none;
};

#if YOKE_HAS_GPU

inline std::string uuid_text(const cudaUUID_t& uuid) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string out = "GPU";
  for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
    const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) out += '-';
    out += {hex[byte / 16], hex[byte % 16]};
  }
  return out;
}

/// Describes a GPU, using only calls that create no context.
inline device_info describe_gpu(int ordinal) {
  device_info gpu;
  gpu.ordinal = ordinal;
  cudaDeviceProp properties{};
  if (const cudaError_t code = tolerate(cudaGetDeviceProperties(&properties, ordinal))) {
    gpu.problem = cuda_text(code);
    return gpu;
  }
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    tolerate(cudaDeviceGetAttribute(&value, which, ordinal));
    return value;
  };
  std::array<char, 32> bus{};
  tolerate(cudaDeviceGetPCIBusId(bus.data(), static_cast<int>(bus.size()), ordinal));
  gpu.name = properties.name;
  gpu.uuid = uuid_text(properties.uuid);
  gpu.pci_bus_id = bus.data();
  gpu.total_memory = gpu.available_memory = properties.totalGlobalMem;
  gpu.display = attribute(cudaDevAttrKernelExecTimeout) != 0;
  gpu.integrated = attribute(cudaDevAttrIntegrated) != 0;
  const int sm = gpu.compute_capability = properties.major * 10 + properties.minor;
  const double cores_per_sm = sm == 60 || (sm >= 70 && sm <= 80) ? 64 : 128;
  gpu.flops = 2e3 * cores_per_sm * properties.multiProcessorCount * attribute(cudaDevAttrClockRate);
  gpu.memory_bandwidth =
      2e3 / 8 * properties.memoryBusWidth * attribute(cudaDevAttrMemoryClockRate);
  if (attribute(cudaDevAttrComputeMode) == cudaComputeModeProhibited)
    gpu.problem = "its compute mode prohibits CUDA programs";
  return gpu;
}

inline std::string why_no_gpu(cudaError_t code) {
  int driver_version = 0;
  tolerate(cudaDriverGetVersion(&driver_version));
  if (driver_version == 0) return "the NVIDIA driver is missing. Install it";
  if (code == cudaErrorInsufficientDriver)
    return "the NVIDIA driver is older than this program's CUDA runtime. Update it";
  if (const auto list = environment("CUDA_VISIBLE_DEVICES"))
    return "CUDA_VISIBLE_DEVICES is \"" + *list + "\", which shows none. Unset or correct it";
  return "CUDA says \"" + cuda_text(code) + "\", and CUDA_VISIBLE_DEVICES is not set";
}

inline visible_gpus find_gpus() {
  int count = 0;
  const cudaError_t code = tolerate(cudaGetDeviceCount(&count));
  if (code != cudaSuccess || count == 0) return {{}, why_no_gpu(code)};
  visible_gpus found;
  for (int ordinal = 0; ordinal < count; ++ordinal)
    found.gpus.push_back(describe_gpu(ordinal));
  return found;
}

#else

inline visible_gpus find_gpus() {
  return {{}, "this program links yoke::host. Link yoke::cuda or yoke::mixed to use GPUs"};
}

#endif

} // namespace YOKE_ABI
} // namespace yoke::detail
