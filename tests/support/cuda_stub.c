// A libcuda.so.1 that runs nothing and keeps its last launch. Like the real one, it refuses a thread with
// no context, and a kernel that takes more than 48 KiB of shared memory without having opted in.
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SHARED_BYTES 49152

struct CUfunc_st {
  char name[256];
  int shared_bytes;
};

static __thread CUcontext context;

// cuda_stub.py sets the sizes, which end at a zero, and reads the rest.
int parameter_bytes[64];
int launch_count;
unsigned launch_grid[3], launch_block[3], launch_shared_bytes, launch_attributes;
CUstream launch_stream;
char launch_name[256];
unsigned char launch_arguments[4096];

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->sharedMemBytes > function->shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  launch_count++;
  memcpy(launch_grid, &config->gridDimX, sizeof launch_grid);
  memcpy(launch_block, &config->blockDimX, sizeof launch_block);
  launch_shared_bytes = config->sharedMemBytes;
  launch_attributes = config->numAttrs;
  launch_stream = config->hStream;
  strcpy(launch_name, function->name);
  for (int i = 0, offset = 0; parameter_bytes[i]; offset += parameter_bytes[i++])
    memcpy(launch_arguments + offset, parameters[i], parameter_bytes[i]);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  *module = (CUmodule)1;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = calloc(1, sizeof **function);
  strncpy((*function)->name, name, sizeof (*function)->name - 1);
  (*function)->shared_bytes = DEFAULT_SHARED_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 232448; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = 233472; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

// Keeps what it is told, so that equal descriptors have equal bytes. It refuses what the driver refuses.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  cuuint64_t words[16] = {(cuuint64_t)address, 0, type, swizzle};
  if (words[0] % 16 || rank > 3) return CUDA_ERROR_INVALID_VALUE;
  for (unsigned i = 0; i < rank; i++) {
    if (box[i] > 256 || (i && strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    words[4 + 3 * i] = shape[i], words[5 + 3 * i] = box[i], words[6 + 3 * i] = i ? strides[i - 1] : 0;
  }
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_CONTEXT ? "no context on this thread" : "invalid value";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *current) { *current = context; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext current) { context = current; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { *primary = (CUcontext)1; return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = 13020; return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// Triton links against these, but no launch calls them.
CUresult cuInit(unsigned flags) { return CUDA_ERROR_NO_DEVICE; }
CUresult cuDeviceGetCount(int *count) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetDevice(CUdevice *device) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return CUDA_ERROR_NOT_SUPPORTED; }
