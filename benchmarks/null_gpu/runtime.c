// The CUDA runtime, driver, cuBLAS and NCCL of a node with 8 H100s that do no work. It is preloaded under torch.
// Only the calls whose answers matter are here. environment.py generates the others, which report success.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>
#include <vector_types.h>

typedef void *Handle;
static _Thread_local int last_error;
static int fail(int error) { return last_error = error; }
static int new_handle(Handle *handle) {
  static atomic_uintptr_t next = 4096;
  *handle = (Handle)(next += 16);
  return cudaSuccess;
}
#define MAKES_A_HANDLE(name) int name(Handle *handle) { return new_handle(handle); }
#define ANSWERS(name, value) int name(int *answer) { *answer = value; return cudaSuccess; }

int cudaGetLastError(void) { int error = last_error; last_error = cudaSuccess; return error; }
const char *cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory"
       : error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
       : "operation not permitted when stream is capturing";
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return 0; }

// Counts. What is recorded into a graph counts at each of its replays, which is one launch.

typedef struct { atomic_llong launches, host_waits, sent_bytes, flops; } Counts;
Counts null_counts;
static struct { Handle stream; Counts *graph; unsigned long long id; int is_spoilt; } capture;
static Counts *tally(void) { return capture.graph ? capture.graph : &null_counts; }
static int is_captured(Handle stream) { return capture.graph && stream == capture.stream; }
static int launch(void) { tally()->launches++; return cudaSuccess; }
void null_add_flops(long long flops) { tally()->flops += flops; }

// Devices

#define DEVICE_BYTES (81079ULL << 20)
static _Thread_local int current_device;
static atomic_uint devices_with_a_context;
ANSWERS(cudaGetDeviceCount, 8)
ANSWERS(cudaGetDevice, current_device)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaRuntimeGetVersion, 13000)
MAKES_A_HANDLE(cuCtxGetCurrent)
int cudaSetDevice(int device) { devices_with_a_context |= 1u << (current_device = device); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0, *active = devices_with_a_context >> device & 1;
  return 0;
}

static const struct cudaDeviceProp H100 = {
  .name = "NVIDIA H100 80GB HBM3", .major = 9, .totalGlobalMem = DEVICE_BYTES, .unifiedAddressing = 1,
  .multiProcessorCount = 132, .warpSize = 32, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120,
  .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
  .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
  .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10,
  .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
};
int cudaGetDeviceProperties(struct cudaDeviceProp *properties) { *properties = H100; return 0; }
static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrComputeCapabilityMinor: return H100.minor;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrL2CacheSize: return H100.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ: return H100.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ: return H100.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerBlock;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 1;
  }
}
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }

static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
  if (status) *status = 0;
  return 0;
}

// Memory is addresses, which are never used twice. The host crashes if it touches the device's, as on a GPU.

#define ARENA_BYTES (1ULL << 44)
#define PAGE_BYTES (1ULL << 21)
typedef struct { char *start; atomic_size_t end, used; size_t sizes[ARENA_BYTES / PAGE_BYTES]; } Arena;
static Arena on_device, pinned;

static void *allocate(Arena *arena, size_t size) {
  if (!arena->start) arena->start = mmap(0, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  size_t offset = atomic_fetch_add(&arena->end, (size / PAGE_BYTES + 1) * PAGE_BYTES);
  arena->used += arena->sizes[offset / PAGE_BYTES] = size;
  return arena->start + offset;
}
static size_t size_of(Arena *arena, char *block) { return block ? arena->sizes[(block - arena->start) / PAGE_BYTES] : 0; }
static int holds(Arena *arena, const char *address) { return arena->start && (size_t)(address - arena->start) < ARENA_BYTES; }

int cudaMalloc(void **block, size_t size) {
  if (on_device.used + size > DEVICE_BYTES) return fail(cudaErrorMemoryAllocation);
  *block = allocate(&on_device, size);
  return cudaSetDevice(current_device);
}
int cudaFree(void *block) { on_device.used -= size_of(&on_device, block); return 0; }
// Expandable segments take their addresses first, and their memory a page at a time. A handle is its size.
int cuMemAddressReserve(void **block, size_t size) {
  *block = allocate(&on_device, size);
  return cudaFree(*block);
}
int cuMemCreate(size_t *handle, size_t size) {
  if (on_device.used + size > DEVICE_BYTES) return cudaErrorMemoryAllocation;
  on_device.used += *handle = size;
  return 0;
}
int cuMemRelease(size_t handle) { on_device.used -= handle; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = (*total = DEVICE_BYTES) - on_device.used; return 0; }
int cudaHostAlloc(void **block, size_t size) { return mprotect(*block = allocate(&pinned, size), size, PROT_READ | PROT_WRITE); }
int cudaFreeHost(void *block) { return madvise(block, size_of(&pinned, block), MADV_DONTNEED); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  enum cudaMemoryType type = holds(&on_device, address) ? cudaMemoryTypeDevice
                           : holds(&pinned, address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  *found = (struct cudaPointerAttributes){.type = type, .device = current_device};
  return 0;
}
int cuPointerGetAttribute(uintptr_t *on_the_device, int which, uintptr_t address) { *on_the_device = address; return 0; }

// A lone bool reads as true and all else as 0. A large copy is left out, so that the host's pages stay untouched.
int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost && size < 32 << 20) memset(to, size == 1, size);
  return 0;
}
int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  null_counts.host_waits++;
  return cudaMemcpyAsync(to, from, size, kind);
}

// Streams, events and graphs

MAKES_A_HANDLE(cudaStreamCreate)
MAKES_A_HANDLE(cudaStreamCreateWithPriority)
MAKES_A_HANDLE(cudaEventCreate)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 50; return 0; }

static int host_wait(int spoils_capture) {
  null_counts.host_waits++;
  capture.is_spoilt |= spoils_capture;
  return spoils_capture ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}
int cudaStreamSynchronize(Handle stream) { return host_wait(is_captured(stream)); }
int cudaDeviceSynchronize(void) { return host_wait(capture.graph != 0); }
int cudaEventSynchronize(void) { return host_wait(0); }

int cudaStreamBeginCapture(Handle stream) {
  capture.stream = stream, capture.graph = calloc(1, sizeof(Counts)), capture.is_spoilt = 0, capture.id++;
  return 0;
}
int cudaStreamEndCapture(Handle stream, Counts **graph) {
  *graph = capture.is_spoilt ? 0 : capture.graph;
  capture.graph = 0;
  return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}
int cudaStreamIsCapturing(Handle stream, int *status) { *status = is_captured(stream); return 0; }
int cudaStreamGetCaptureInfo(Handle stream, int *status, unsigned long long *id, Counts **graph, void *nodes,
                             void *edges, size_t *count) {
  *status = is_captured(stream);
  if (id) *id = *status * capture.id;
  if (graph) *graph = capture.graph;
  if (count) *count = 0;
  return 0;
}
int cudaGraphGetNodes(Counts *graph, void *nodes, size_t *count) { *count = graph->launches; return 0; }
int cudaGraphInstantiateWithFlags(Counts **runnable, Counts *graph) { *runnable = graph; return 0; }
int cudaGraphLaunch(Counts *graph) { null_add_flops(graph->flops); return launch(); }

// Kernels: torch's own come through the runtime, and Triton's through the driver.

static _Thread_local struct { dim3 grid, block; size_t shared; Handle stream; } call;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, Handle stream) {
  call.grid = grid, call.block = block, call.shared = shared, call.stream = stream;
  return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, Handle *stream) {
  *grid = call.grid, *block = call.block, *shared = call.shared, *stream = call.stream;
  return 0;
}
Handle *__cudaRegisterFatBinary(void) { static Handle binary; return &binary; }
int __cudaGetKernel(Handle *kernel, Handle function) { *kernel = function; return 0; }
int cudaLaunchKernel(Handle kernel, dim3 grid, dim3 block) {
  int fits = grid.x && grid.y && grid.z && grid.y <= H100.maxGridSize[1] && grid.z <= H100.maxGridSize[2] &&
             (size_t)block.x * block.y * block.z <= H100.maxThreadsPerBlock;
  return fits ? launch() : fail(cudaErrorInvalidConfiguration);
}
int __cudaLaunchKernel(Handle kernel, dim3 grid, dim3 block) { return cudaLaunchKernel(kernel, grid, block); }
#define LAUNCHES(name) int name(void) { return launch(); }
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
MAKES_A_HANDLE(cuModuleLoad)
MAKES_A_HANDLE(cuModuleLoadData)
MAKES_A_HANDLE(cuModuleGetFunction)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = H100.maxThreadsPerBlock, .numRegs = 32, .ptxVersion = 90,
                                       .binaryVersion = 90, .maxDynamicSharedSizeBytes = H100.sharedMemPerBlockOptin};
  return 0;
}
int cuFuncGetAttribute(int *value, int which) {
  enum { MOST_THREADS = 0, REGISTERS = 4 };
  *value = which == MOST_THREADS ? H100.maxThreadsPerBlock : which == REGISTERS ? 32 : 0;
  return 0;
}

// cuBLAS

MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasLtMatmul)
int cublasLtMatmulAlgoGetHeuristic(Handle library, Handle product, Handle a, Handle b, Handle c, Handle d,
                                   Handle preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

// NCCL. The bytes are those that a rank would send if each collective were a ring.

typedef struct { int ranks, rank; } Group;
typedef struct { char bytes[128]; } UniqueId;
ANSWERS(ncclGetVersion, 22809)
int ncclCommInitRankConfig(Group **group, int ranks, UniqueId id, int rank) {
  *group = malloc(sizeof(Group));
  **group = (Group){ranks, rank};
  return 0;
}
int ncclCommSplit(Group *whole, int colour, int key, Group **part) {  // Only its other ranks could tell a part's size.
  *part = whole;
  return 0;
}
int ncclCommCount(Group *group, int *ranks) { *ranks = group->ranks; return 0; }
int ncclCommUserRank(Group *group, int *rank) { *rank = group->rank; return 0; }
int ncclCommGetAsyncError(Group *group, int *error) { *error = 0; return 0; }

static int send(double values, int type) {
  static const int bytes_of_type[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  tally()->sent_bytes += (long long)(values * bytes_of_type[type]);
  return 0;
}
static double others(Group *group) { return group->ranks - 1; }
int ncclAllReduce(void *from, void *to, size_t count, int type, int operation, Group *group) {
  return send(2 * count * others(group) / group->ranks, type);
}
int ncclReduceScatter(void *from, void *to, size_t count, int type, int operation, Group *group) {
  return send(count * others(group), type);
}
int ncclAllGather(void *from, void *to, size_t count, int type, Group *group) { return send(count * others(group), type); }
int ncclAlltoAll(void *from, void *to, size_t count, int type, Group *group) { return send(count * others(group), type); }
int ncclBcast(void *values, size_t count, int type, int root, Group *group) {
  return send(count * others(group) / group->ranks, type);
}
int ncclSend(void *from, size_t count, int type, int peer, Group *group) { return send(count * (peer != group->rank), type); }
