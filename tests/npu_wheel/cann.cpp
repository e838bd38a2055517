// The few CANN calls whose answers matter. stubs.py adds the rest, which note the call and succeed.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_set>

// Never destroyed: torch_npu makes calls while the process exits.
static auto& calls = *new std::string(" ");
static auto& calls_mutex = *new std::mutex;

extern "C" {
long note_call(const char* name) {
  std::lock_guard<std::mutex> lock(calls_mutex);
  std::string word = std::string(name) + " ";
  if (calls.find(" " + word) == std::string::npos) calls += word;
  return 0;
}

const char* stub_calls() { return calls.c_str(); }

// The version is the first field of the structure.
int aclsysGetCANNVersion(int, char* version) {
  std::strcpy(version, "8.3.RC1");
  return 0;
}

int aclrtGetDeviceCount(uint32_t* count) {
  const char* asked = std::getenv("STUB_NPU_COUNT");
  *count = asked ? std::atoi(asked) : 0;
  return 0;
}

int aclrtGetDevice(int32_t* device) {
  *device = 0;
  return 0;
}

const char* aclrtGetSocName() { return "Ascend910B1"; }

// Device memory is host memory, so NPU tensors can be allocated and copied, though not computed on.
int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *free = size_t{48} << 30;
  *total = size_t{64} << 30;
  return 0;
}

// It is zeroed, so that the results of the empty kernels are the same on every run.
int aclrtMalloc(void** memory, size_t size, int) {
  *memory = std::calloc(size, 1);
  return *memory == nullptr;
}

int aclrtMallocAlign32(void** memory, size_t size, int) { return aclrtMalloc(memory, size, 0); }
int aclrtMallocHost(void** memory, size_t size) { return aclrtMalloc(memory, size, 0); }

int aclrtMemcpy(void* to, size_t, const void* from, size_t size, int) {
  std::memcpy(to, from, size);
  return 0;
}

int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t size, int, void*) {
  return aclrtMemcpy(to, size, from, size, 0);
}

int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) {
  return aclrtMalloc(stream, 1, 0);
}

// Right for a world of one rank.
int HcclAllGather(void* from, void* to, uint64_t count, int type, void*, void*) {
  static const size_t bytes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};  // by HcclDataType
  std::memmove(to, from, count * bytes[type]);
  return note_call("HcclAllGather");
}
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
