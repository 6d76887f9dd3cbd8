#include "machine.h"

#include <stdexcept>

#ifdef LORIKEET_ARM_VARIANTS
#include <sys/auxv.h>
#endif

#ifdef LORIKEET_AMX_VARIANT
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define LORIKEET_DECLARE(isa)    \
  namespace isa {                \
  extern const Kernels kKernels; \
  }

namespace lorikeet {

LORIKEET_DECLARE(portable)
LORIKEET_DECLARE(neon_dot)
LORIKEET_DECLARE(avx2)
LORIKEET_DECLARE(avx512)
LORIKEET_DECLARE(avx512_vnni)
LORIKEET_DECLARE(avx512_bf16)
LORIKEET_DECLARE(amx)
LORIKEET_DECLARE(amx_emulated)
LORIKEET_DECLARE(avx512_emulated)
LORIKEET_DECLARE(avx512_bf16_emulated)

#ifdef LORIKEET_AMX_VARIANT
// Linux 5.16 and later let a process use the tile registers once it has asked. That covers all its threads.
static bool may_use_amx() {
  constexpr unsigned kBf16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) &&
         (features & kBf16TilesAndInt8) == kBf16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> found;
#ifdef LORIKEET_X86_VARIANTS
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#ifdef LORIKEET_AMX_VARIANT
  if (has_bf16 && may_use_amx()) found.push_back(&amx::kKernels);
#endif
  if (has_bf16) found.push_back(&avx512_bf16::kKernels);
  if (has_vnni) found.push_back(&avx512_vnni::kKernels);
  if (has_avx512) found.push_back(&avx512::kKernels);
  if (has_avx2) found.push_back(&avx2::kKernels);
#ifdef LORIKEET_EMULATED_AVX512
  if (has_avx2 && !has_vnni) found.push_back(&avx512_emulated::kKernels);
  if (has_avx2 && !has_bf16) found.push_back(&avx512_bf16_emulated::kKernels);
#endif
#ifdef LORIKEET_CHECKED
  if (has_avx2) found.push_back(&amx_emulated::kKernels);
#endif
#endif
#ifdef LORIKEET_ARM_VARIANTS
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_dot::kKernels);
#endif
  found.push_back(&portable::kKernels);
  return found;
}

static const Kernels& find_kernels(const std::string& variant) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (variant == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + variant + " kernels");
}

Machine::Machine(const std::string& variant, int threads) : kernels(find_kernels(variant)), pool(threads) {}

}  // namespace lorikeet
