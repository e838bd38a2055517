// The few CANN calls whose answers matter. stubs.py adds the rest, which only return success.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_set>

extern "C" {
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

int aclrtMalloc(void** memory, size_t size, int) { return posix_memalign(memory, 512, size); }
int aclrtMallocAlign32(void** memory, size_t size, int) { return aclrtMalloc(memory, size, 0); }
int aclrtMallocHost(void** memory, size_t size) { return aclrtMalloc(memory, size, 0); }

int aclrtMemcpy(void* to, size_t, const void* from, size_t size, int) {
  std::memcpy(to, from, size);
  return 0;
}

int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t size, int, void*) {
  return aclrtMemcpy(to, size, from, size, 0);
}

int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) { return aclrtMalloc(stream, 1, 0); }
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
