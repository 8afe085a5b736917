// `overlap CASE` does something beside a running kernel, which only some cards allow.
#include "check.hpp"

__global__ void produce(int* out) { *out = 7; }

/// Adds `early`, which it reads before it waits, to `late`, which it reads afterwards.
__global__ void consume(int* out, const int* early, const int* late) {
  const int first = *early;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  *out = first + *late;
}

int launch_pair(int early, bool host_waits) {
  int* const data = on_device<int>(0, 3);
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, 1, 0, stream_on(0), &attribute, 1};
  OK(cudaMemsetAsync(data, 0, 3 * sizeof(int), config.stream));
  produce<<<1, 1, 0, config.stream>>>(data);
  if (host_waits) OK(cudaStreamSynchronize(config.stream));
  OK(cudaLaunchKernelEx(&config, consume, data + 2, data + early, data));
  return fetch(data + 2, config.stream);
}

/// The host reads managed memory that no kernel uses.
void read_managed(bool host_waits) {
  int* managed = nullptr;
  OK(cudaMallocManaged(&managed, sizeof(int)));
  *managed = 5;
  produce<<<1, 1>>>(on_device<int>(0, 1));
  if (host_waits) OK(cudaDeviceSynchronize());
  CHECK(*static_cast<volatile int*>(managed) == 5);
}

int main(int argc, char** argv) {
  return run_case(argc, argv,
                  {{"waits_first", [] { CHECK(launch_pair(1, false) == 7); }},
                   {"reads_first", [] { CHECK(launch_pair(0, false) == 14); }},
                   {"after_host_wait", [] { CHECK(launch_pair(0, true) == 14); }},
                   {"managed_early", [] { read_managed(false); }},
                   {"managed_late", [] { read_managed(true); }}});
}
