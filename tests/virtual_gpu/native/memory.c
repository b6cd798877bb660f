// Device memory is one stretch of the host's address space. No address is given out twice.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "device.h"

#define ARENA_BYTES (1ul << 40)
#define PAGE_BYTES 4096ul
#define POISON 0xFF                 // NaN in every float format, and -1 as an integer.
#define POISONED_BYTES (64ul << 20)  // Of each allocation. The rest of a huge one costs nothing until it is used.

// What the emulator lets a kernel reach, unless it is told the kernel's tensors.
uintptr_t virtual_gpu_memory_begin, virtual_gpu_memory_end;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool is_device_memory(uintptr_t address) {
  return virtual_gpu_memory_begin <= address && address < virtual_gpu_memory_end;
}

static char *reserve(size_t bytes) {
  if (!virtual_gpu_memory_begin) {
    void *arena = mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED) return NULL;
    virtual_gpu_memory_begin = virtual_gpu_memory_end = (uintptr_t)arena;
  }
  if (bytes > virtual_gpu_memory_begin + ARENA_BYTES - virtual_gpu_memory_end) return NULL;
  virtual_gpu_memory_end += bytes;
  return (char *)virtual_gpu_memory_end - bytes;
}

// A page ahead of each allocation holds its size.
cudaError_t cudaMalloc(void **address, size_t bytes) {
  size_t reserved = PAGE_BYTES + (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
  bind_context();
  pthread_mutex_lock(&lock);
  char *header = reserve(reserved);
  pthread_mutex_unlock(&lock);
  if (!header) return fail(cudaErrorMemoryAllocation, "out of memory");
  *(size_t *)header = reserved;
  *address = memset(header + PAGE_BYTES, POISON, bytes < POISONED_BYTES ? bytes : POISONED_BYTES);
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  bind_context();
  if (!address) return cudaSuccess;
  char *header = (char *)address - PAGE_BYTES;
  madvise(header, *(size_t *)header, MADV_DONTNEED);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  struct cudaDeviceProp chip;
  cudaError_t error = cudaGetDeviceProperties(&chip, current_device());
  *free_bytes = *total_bytes = chip.totalGlobalMem;
  return error;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  return posix_memalign(address, PAGE_BYTES, bytes) ? fail(cudaErrorMemoryAllocation, "out of memory") : cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) { return free(address), cudaSuccess; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  bool on_device = is_device_memory((uintptr_t)address);
  *attributes = (struct cudaPointerAttributes){.type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

// Only `item()` and `resize_` come here, since `copy_` is computed in Python.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (virtual_gpu_capture(stream))
    return fail(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing");
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}
