// One library that answers for both CUDA's runtime and its driver. It is preloaded, so torch and Triton call it
// in place of NVIDIA's. A function that it lacks reaches the real runtime, which finds no driver and fails.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

// Two, so that a test can see a launch go to the wrong one. They share their memory.
#define DEVICE_COUNT 2
#define DEFAULT_SHARED_BYTES 49152
#define MAX_THREADS_PER_BLOCK 1024

// runtime.c
int current_device(void);
cudaError_t fail(cudaError_t error, const char *message);
const char *error_message(int error);

// memory.c
bool is_device_memory(uintptr_t address);

// driver.c
void bind_context(void);

// streams.c
uint64_t virtual_gpu_capture(cudaStream_t stream);

// Python's side, which library.py sets. Each returns zero, or calls `virtual_gpu_fail`.
typedef struct {
  int (*load)(const void *cubin, const char *path, uint64_t *module);
  int (*launch)(uint64_t module, const char *name, const unsigned *grid, unsigned threads, unsigned shared_bytes,
                bool dependent, cudaStream_t stream, void **parameters);
  int (*replay)(uint64_t graph, cudaStream_t stream);
} Callbacks;
extern Callbacks virtual_gpu_callbacks;
