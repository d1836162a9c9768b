// Which of the compiled instruction sets this processor has.
#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace echodraft::kernels {

extern const Kernels kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonI8mm;

namespace {

std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found = {&scalar::kKernels};
#if defined(__x86_64__)
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(&kAvx2);
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512) found.push_back(&kAvx512);
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) found.push_back(&kAvxVnni);
    if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512Vnni);
#elif defined(__aarch64__) && defined(__APPLE__)
    const auto has = [](const char* feature) {
        int value = 0;
        size_t size = sizeof value;
        return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
    };
    if (has("hw.optional.arm.FEAT_DotProd")) found.push_back(&kNeon);
#elif defined(__aarch64__) && defined(__linux__)
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return found;
    found.push_back(&kNeon);
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) found.push_back(&kNeonI8mm);
#endif
    return found;
}

}  // namespace

std::span<const Kernels* const> supported_kernels() {
    static const std::vector<const Kernels*> found = detect();
    return found;
}

}  // namespace echodraft::kernels
