// The device as CUDA's runtime describes it, and the runtime's errors.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

Callbacks virtual_gpu_callbacks;

static __thread int device;
static __thread cudaError_t last_error;
static __thread cudaError_t explained_error;
static __thread char explanation[900];  // Triton appends it to a prefix in a buffer of 1,024 bytes.

// Errors

cudaError_t fail(cudaError_t error, const char *message) {
  snprintf(explanation, sizeof explanation, "%s", message);
  return last_error = explained_error = error;
}

// The driver's errors go to their caller alone, and are not kept for `cudaGetLastError`.
int virtual_gpu_fail(const char *message) {
  fail(cudaErrorLaunchFailure, message);
  return cudaGetLastError();
}

const char *error_message(int error) {
  return error == (int)explained_error ? explanation : "the virtual GPU refused the call";
}

const char *cudaGetErrorString(cudaError_t error) { return error_message(error); }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// Kernels that were compiled into a library have no PTX for us, so an op that reaches one must not pass for done.

static cudaError_t refuse_kernel(void) {
  return fail(cudaErrorNotSupported, "the virtual GPU cannot run this op's CUDA kernel: see tests/virtual_gpu/aten");
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  return refuse_kernel();
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return refuse_kernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return refuse_kernel();
}

// The device

int current_device(void) { return device; }
cudaError_t cudaGetDevice(int *index) { return *index = device, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = DEVICE_COUNT, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICE_COUNT) return fail(cudaErrorInvalidDevice, "invalid device ordinal");
  device = index;
  bind_context();
  return cudaSuccess;
}

// What differs between chips comes from the target's file, through a variable that environment.py writes.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *chip, int index) {
  *chip = (struct cudaDeviceProp){
      .warpSize = 32,
      .totalGlobalMem = 80ul << 30,
      .sharedMemPerBlock = DEFAULT_SHARED_BYTES,
      .maxThreadsPerBlock = MAX_THREADS_PER_BLOCK,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .memoryBusWidth = 4096,
  };
  const char *description = getenv("VIRTUAL_GPU_CHIP");
  int arch;
  if (!description ||
      sscanf(description, "%d %d %zu %zu %d %d %d %255[^\n]", &arch, &chip->multiProcessorCount,
             &chip->sharedMemPerBlockOptin, &chip->sharedMemPerMultiprocessor, &chip->regsPerMultiprocessor,
             &chip->maxThreadsPerMultiProcessor, &chip->l2CacheSize, chip->name) != 8)
    return fail(cudaErrorInvalidValue, "VIRTUAL_GPU_CHIP does not describe a chip");
  chip->major = arch / 10;
  chip->minor = arch % 10;
  chip->regsPerBlock = chip->regsPerMultiprocessor;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
  struct cudaDeviceProp chip;
  cudaError_t error = cudaGetDeviceProperties(&chip, index);
  if (error) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = chip.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = chip.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = chip.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = chip.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = chip.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = chip.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = chip.regsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = chip.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = chip.sharedMemPerMultiprocessor; break;
    case cudaDevAttrL2CacheSize: *value = chip.l2CacheSize; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = chip.memoryBusWidth; break;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: *value = 2000000; break;  // In kHz. Inductor divides by rates made of them.
    default: *value = 0;
  }
  return cudaSuccess;
}
