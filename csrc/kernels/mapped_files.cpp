#include "mapped_files.h"

#ifdef _WIN32  // where a mapped file cannot be cut short
void echodraft::kernels::guard_mapping(uintptr_t, uintptr_t) {}
void echodraft::kernels::release_mapping(uintptr_t) {}
#else
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

namespace echodraft::kernels {
namespace {

// A signal's handler can take no lock, so ranges are only ever added to this list, and reused once they are empty.
struct Range {
    std::atomic<uintptr_t> begin, end;
    Range* next;
};

std::atomic<Range*> ranges = nullptr;
std::mutex mutex;
struct sigaction former;
uintptr_t page_size;

void on_bus_error(int signal, siginfo_t* info, void*) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    for (const Range* range = ranges; range && info->si_code > 0; range = range->next) {
        const uintptr_t end = range->end, page = address / page_size * page_size;
        if (address < range->begin || address >= end) continue;
        constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap(reinterpret_cast<void*>(page), end - page, PROT_READ, kFlags, -1, 0) != MAP_FAILED) return;
    }
    sigaction(signal, &former, nullptr);
    raise(signal);
}

}  // namespace

void guard_mapping(uintptr_t begin, uintptr_t end) {
    const std::lock_guard lock(mutex);
    if (!ranges) {
        page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
        struct sigaction ours = {};
        ours.sa_sigaction = on_bus_error;
        ours.sa_flags = SA_SIGINFO;
        sigaction(SIGBUS, &ours, &former);
    }
    Range* range = ranges;
    while (range && range->end) range = range->next;
    if (!range) {
        range = new Range{0, 0, ranges};
        ranges = range;
    }
    range->begin = begin;
    range->end = end;
}

void release_mapping(uintptr_t begin) {
    const std::lock_guard lock(mutex);
    for (Range* range = ranges; range; range = range->next) {
        if (range->begin == begin) range->end = 0;
    }
}

}  // namespace echodraft::kernels
#endif
