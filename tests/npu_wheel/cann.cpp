// The few CANN calls whose answers matter. stubs.py adds the rest, which only return success.
#include <cstdint>
#include <cstdlib>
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
