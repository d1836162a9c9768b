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

#if defined(__x86_64__)
constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;

struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
};

// All zeros for a leaf of CPUID that this processor lacks.
Leaf leaf(unsigned number, unsigned part) {
    Leaf read;
    __get_cpuid_count(number, part, &read.a, &read.b, &read.c, &read.d);
    return read;
}
#endif

std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found = {&scalar::kKernels};
#if defined(__x86_64__)
    // __builtin_cpu_supports would need a runtime library that Clang does not link on Windows.
    const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    const Leaf basic = leaf(1, 0), extended = leaf(7, 0);
    if (!all(basic.c, bit_OSXSAVE | bit_F16C | bit_FMA) || !all(extended.b, bit_AVX2)) return found;
    unsigned saved = 0, unused = 0;  // the registers that the system keeps for each thread
    asm volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if (!all(saved, kYmmState)) return found;
    found.push_back(&kAvx2);
    const bool avx512 =
        all(saved, kZmmState) && all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    if (avx512) found.push_back(&kAvx512);
    if (all(leaf(7, 1).a, bit_AVXVNNI)) found.push_back(&kAvxVnni);
    if (avx512 && all(extended.c, bit_AVX512VNNI)) found.push_back(&kAvx512Vnni);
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
