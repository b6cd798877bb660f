// The driver's calls that Triton's launcher and Inductor's make. Like the real driver, this refuses a thread with
// no context, a grid out of range, and a kernel that takes more than 48 KiB of shared memory without opting in.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

#define PRIMARY_CONTEXT ((CUcontext)1)

struct CUfunc_st {
  uint64_t module;
  char *name;
  int device;
  unsigned shared_bytes;
};

static __thread CUcontext context;

void bind_context(void) { context = PRIMARY_CONTEXT; }

static CUresult refuse(CUresult error, const char *message) {
  fail((cudaError_t)error, message);
  return (CUresult)cudaGetLastError();
}

static CUresult unsupported(void) { return refuse(CUDA_ERROR_NOT_SUPPORTED, "the virtual GPU lacks this call"); }
static CUresult no_context(void) { return refuse(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"); }

// Kernels

static CUresult load(CUmodule *module, const void *cubin, const char *path) {
  return context ? virtual_gpu_callbacks.load(cubin, path, (uint64_t *)module) : no_context();
}

CUresult cuModuleLoadData(CUmodule *module, const void *cubin) { return load(module, cubin, NULL); }
CUresult cuModuleLoad(CUmodule *module, const char *path) { return load(module, NULL, path); }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = malloc(sizeof **function);
  **function = (struct CUfunc_st){(uint64_t)module, strdup(name), current_device(), DEFAULT_SHARED_BYTES};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS_PER_BLOCK : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  int most;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, function->device);
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return unsupported();
  if (value > most) return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than the chip has");
  function->shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  if (!context) return no_context();
  if (function->device != current_device())
    return refuse(CUDA_ERROR_INVALID_HANDLE, "the kernel was loaded for another device");
  if (config->sharedMemBytes > function->shared_bytes)
    return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than the kernel opted in to");
  if (!grid[0] || !grid[1] || !grid[2] || grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535)
    return refuse(CUDA_ERROR_INVALID_VALUE, "the grid is out of range");
  bool dependent = false;
  for (unsigned i = 0; i < config->numAttrs; i++) {
    const CUlaunchAttribute *attribute = &config->attrs[i];
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      dependent = attribute->value.programmaticStreamSerializationAllowed;
  }
  unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  return virtual_gpu_callbacks.launch(function->module, function->name, grid, threads, config->sharedMemBytes,
                                      dependent, config->hStream, parameters);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
  CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

// The real encoding is secret. This one is the emulator's `TensorMap`, and it refuses what the driver refuses.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  struct {
    uint64_t address, unused, type, swizzle;
    struct {
      uint64_t extent, box, stride;
    } axes[4];
  } encoded = {(uintptr_t)address, 0, type, swizzle};
  if (rank > 4) return unsupported();
  if (encoded.address % 16) return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map's address is misaligned");
  for (unsigned i = 0; i < rank; i++) {
    encoded.axes[i].extent = shape[i];
    encoded.axes[i].box = box[i];
    encoded.axes[i].stride = i ? strides[i - 1] : 0;
    if (!shape[i] || box[i] > 256 || encoded.axes[i].stride % 16)
      return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map's extent, box or stride is out of range");
  }
  memcpy(map, &encoded, sizeof encoded);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return unsupported();
  if (address && !is_device_memory(address)) return refuse(CUDA_ERROR_INVALID_VALUE, "not a device pointer");
  *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

// Devices and contexts. The driver numbers its attributes as the runtime does.

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = error_message(error), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = DEVICE_COUNT, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current_device(), CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *current) { return *current = context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext current) { return context = current, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { return *primary = PRIMARY_CONTEXT, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return (CUresult)cudaStreamIsCapturing(stream, (enum cudaStreamCaptureStatus *)status);
}

// Triton links against these, and no launch calls them.
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return unsupported(); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return unsupported(); }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
  return unsupported();
}

// torch looks up every call that it might make, and insists on finding each.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
