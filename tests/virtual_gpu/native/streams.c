// Streams, events and the capture of CUDA graphs.
//
// All work runs at once, in the order of its calls. What a GPU would be free to reorder is tracked by vector
// clocks: each stream counts its launches, and knows how many of every other stream's it has waited for.
// None of this calls Python, since torch's allocator asks for it while it holds a lock.
#include <stdlib.h>

#include "device.h"

#define MAX_STREAMS 512
#define HANDLE_STEP 16  // The handles below it all name the default stream.

typedef struct {
  uint32_t launches[MAX_STREAMS];
  uint64_t capture;  // The graph that is being captured, or zero.
} Clock;

static Clock streams[MAX_STREAMS];
static Clock host;  // What the CPU has waited for, and so what every later launch comes after.
static size_t stream_count = 1;
static uint64_t graph_count;

static size_t index_of(cudaStream_t stream) { return (uintptr_t)stream / HANDLE_STEP % MAX_STREAMS; }
static Clock *clock_of(cudaStream_t stream) { return &streams[index_of(stream)]; }

static void catch_up(Clock *clock, const Clock *with) {
  for (size_t i = 0; i < stream_count; i++)
    if (clock->launches[i] < with->launches[i]) clock->launches[i] = with->launches[i];
}

static cudaError_t wait_on_host(const Clock *clock) {
  if (clock->capture) return fail(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing");
  catch_up(&host, clock);
  return cudaSuccess;
}

// For streams.py

uint64_t virtual_gpu_capture(cudaStream_t stream) { return clock_of(stream)->capture; }

uint32_t virtual_gpu_count_launch(cudaStream_t stream) {
  catch_up(clock_of(stream), &host);
  return ++clock_of(stream)->launches[index_of(stream)];
}

uint32_t virtual_gpu_awaited(cudaStream_t stream, cudaStream_t other) {
  return clock_of(stream)->launches[index_of(other)];
}

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  size_t index = __atomic_fetch_add(&stream_count, 1, __ATOMIC_RELAXED);
  if (index >= MAX_STREAMS) abort();
  *stream = (cudaStream_t)(index * HANDLE_STEP);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -3, cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_on_host(clock_of(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return wait_on_host(clock_of(stream)); }

cudaError_t cudaDeviceSynchronize(void) {
  cudaError_t error = cudaSuccess;
  for (size_t i = 0; i < stream_count && !error; i++) error = wait_on_host(&streams[i]);
  return error;
}

// An event is a copy of its stream's clock.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof(Clock));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  *(Clock *)event = *clock_of(stream);
  return cudaSuccess;
}

// A stream that waits for an event of a capture joins that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const Clock *recorded = (Clock *)event;
  if (recorded->capture && index_of(stream) == 0)
    return fail(cudaErrorStreamCaptureImplicit, "the default stream would depend on a capturing stream");
  if (recorded->capture) clock_of(stream)->capture = recorded->capture;
  catch_up(clock_of(stream), recorded);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_on_host((Clock *)event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return wait_on_host((Clock *)event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

// Every interval is one second: nobody takes that for a measurement, and a timing loop ends at once.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = 1000, cudaSuccess;
}

// A graph is a number, under which streams.py keeps the launches that were captured.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  clock_of(stream)->capture = ++graph_count;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  const Clock *origin = clock_of(stream);
  uint64_t capture = origin->capture;
  bool all_joined = true;
  for (size_t i = 0; i < stream_count; i++) {
    if (streams[i].capture != capture) continue;
    all_joined &= origin->launches[i] >= streams[i].launches[i];
    streams[i].capture = 0;
  }
  *graph = (cudaGraph_t)capture;
  return all_joined ? cudaSuccess : fail(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = clock_of(stream)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  if (id) *id = clock_of(stream)->capture;
  if (graph) *graph = (cudaGraph_t)clock_of(stream)->capture;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  return *executable = (cudaGraphExec_t)graph, cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return virtual_gpu_callbacks.replay((uint64_t)executable, stream);
}

// torch asks only so as to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaSuccess; }
