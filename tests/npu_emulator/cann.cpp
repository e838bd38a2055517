// The CANN calls whose answers matter. cann.py adds the kernels and the calls that just succeed.
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_set>

// runtime.py's callback. Arguments are integers or pointers, and no call has more than ten.
static long (*hook)(const char* name, const long* arguments) = nullptr;
static thread_local char last_error[2048];
static thread_local int current_device = -1;

#define SERVED_IN_PYTHON(name)                                                                  \
  long name(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j) {   \
    long arguments[] = {a, b, c, d, e, f, g, h, i, j};                                          \
    return hook ? hook(#name, arguments) : 0;                                                   \
  }

// Ascend's driver keeps its mappings, pinned memory included, from a forked child.
// The page before each holds its size.
static const size_t PAGE = 4096;
static int map(void** memory, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* start = (char*)mmap(nullptr, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return 207001;  // ACL_ERROR_RT_MEMORY_ALLOCATION
  *(size_t*)start = size;
  madvise(start + PAGE, size, MADV_DONTFORK);
  *memory = start + PAGE;
  return 0;
}

static int unmap(void* memory) {
  char* start = (char*)memory - PAGE;
  return memory ? munmap(start, PAGE + *(size_t*)start) : 0;
}

// Streams and events are told apart by their addresses. An event holds whether it is pending.
static int handle(void** address) { return (*address = std::calloc(1, sizeof(int))) == nullptr; }

static int copy(void* to, const void* from, size_t size, int direction) {
  std::memmove(to, from, size);
  long arguments[10] = {(long)size, direction};
  return hook ? hook("aclrtMemcpy", arguments) : 0;
}

extern "C" {
void set_hook(long (*function)(const char*, const long*)) { hook = function; }
void set_error(const char* message) { std::strncpy(last_error, message, sizeof(last_error) - 1); }
const char* aclGetRecentErrMsg() { return last_error; }

// The address, offset, size and aclDataType of the last two tensors described to a kernel.
static thread_local long operands[2][4];
long aclCreateTensor(const long* shape, long rank, int dtype, const long*, long offset, int,
                     const long*, long, void* data) {
  long latest[] = {(long)data, offset, 1, dtype};
  while (rank--) latest[2] *= shape[rank];
  std::memcpy(operands[0], operands[1], sizeof latest);
  std::memcpy(operands[1], latest, sizeof latest);
  return 0;
}

long launch(const char* name) {
  long arguments[10] = {(long)name, (long)operands};
  return hook ? hook("launch", arguments) : 0;
}

// The version is the first field of the structure.
int aclsysGetCANNVersion(int, char* version) {
  std::strcpy(version, "8.3.RC1");
  return 0;
}

const char* aclrtGetSocName() { return "Ascend910B1"; }

int aclrtGetDeviceCount(uint32_t* count) {
  *count = std::atoi(std::getenv("NPU_EMULATOR_DEVICES"));
  return 0;
}

int aclrtSetDevice(int32_t device) {
  current_device = device;
  return 0;
}

int aclrtGetDevice(int32_t* device) {
  if (current_device < 0) return 107002;  // ACL_ERROR_RT_CONTEXT_NULL
  *device = current_device;
  return 0;
}

int aclrtGetCurrentContext(long* context) { return (*context = current_device + 1) ? 0 : 107002; }
int aclrtSetCurrentContext(long context) { return aclrtSetDevice(context - 1); }

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *free = size_t{48} << 30;
  *total = size_t{64} << 30;
  return 0;
}

int aclrtMalloc(void** memory, size_t size, int) { return map(memory, size); }
int aclrtMallocAlign32(void** memory, size_t size, int) { return map(memory, size); }
int aclrtMallocHost(void** memory, size_t size) { return map(memory, size); }
int aclrtReserveMemAddress(void** memory, size_t size) { return map(memory, size); }
int aclrtFree(void* memory) { return unmap(memory); }
int aclrtFreeHost(void* memory) { return unmap(memory); }

int aclrtMemcpy(void* to, size_t, const void* from, size_t size, int direction) {
  return copy(to, from, size, direction);
}

int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t size, int direction, void*) {
  return copy(to, from, size, direction);
}

int aclrtCreateStream(void** stream) { return handle(stream); }
int aclrtCreateStreamWithConfig(void** stream) { return handle(stream); }
int aclrtCreateEvent(void** event) { return handle(event); }
int aclrtCreateEventWithFlag(void** event) { return handle(event); }
int aclrtCreateEventExWithFlag(void** event) { return handle(event); }

int aclrtQueryEventStatus(const volatile int* pending, int* complete) {
  *complete = !*pending;
  return 0;
}

int aclrtEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return 0;
}

SERVED_IN_PYTHON(aclGetViewShape)
SERVED_IN_PYTHON(aclrtRecordEvent)
SERVED_IN_PYTHON(aclrtStreamWaitEvent)
SERVED_IN_PYTHON(aclrtSynchronizeEvent)
SERVED_IN_PYTHON(aclrtSynchronizeStream)
SERVED_IN_PYTHON(aclrtSynchronizeStreamWithTimeout)
SERVED_IN_PYTHON(aclrtSynchronizeDevice)
SERVED_IN_PYTHON(HcclGetRootInfo)
SERVED_IN_PYTHON(HcclCommInitRootInfoConfig)
SERVED_IN_PYTHON(HcclAllReduce)
SERVED_IN_PYTHON(HcclReduce)
SERVED_IN_PYTHON(HcclReduceScatter)
SERVED_IN_PYTHON(HcclBroadcast)
SERVED_IN_PYTHON(HcclAllGather)
SERVED_IN_PYTHON(HcclScatter)
SERVED_IN_PYTHON(HcclAlltoAll)
SERVED_IN_PYTHON(HcclAlltoAllV)
SERVED_IN_PYTHON(HcclSend)
SERVED_IN_PYTHON(HcclRecv)
SERVED_IN_PYTHON(HcclBatchSendRecv)
}

// A CUDA build of recent torch has registered allocator option names that torch_npu registers
// too, and a duplicate aborts the process. This library loads between the two.
namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig {
  __attribute__((weak)) static std::unordered_set<std::string>& getMutableKeys();
};

__attribute__((constructor)) static void forget_allocator_keys() {
  if (AcceleratorAllocatorConfig::getMutableKeys) AcceleratorAllocatorConfig::getMutableKeys().clear();
}
}  // namespace c10::CachingAllocator
