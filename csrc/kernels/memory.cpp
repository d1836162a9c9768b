#include "memory.h"

#include <new>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace echodraft::kernels {
namespace {

constexpr size_t kHugePage = 2 << 20;

#ifdef _WIN32
void* map(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap(void* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }
#else
void* map(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? nullptr : start;
}
void unmap(void* start, size_t bytes) { munmap(start, bytes); }

// Gives the system advice on the whole pages within a range. Returns whether it took any.
bool advise(const void* start, size_t bytes, int advice) {
    const size_t page = page_bytes(), address = reinterpret_cast<uintptr_t>(start);
    const size_t first = ceil_div(address, page) * page, last = (address + bytes) / page * page;
    return first < last && madvise(reinterpret_cast<void*>(first), last - first, advice) == 0;
}
#endif

}  // namespace

#ifdef _WIN32
bool release_pages(const void*, size_t) { return false; }  // Windows trims unused pages by itself
#else
size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }
bool release_pages(const void* start, size_t bytes) { return advise(start, bytes, MADV_DONTNEED); }
#endif

void prefer_huge_pages([[maybe_unused]] const void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    advise(start, bytes, MADV_HUGEPAGE);
#endif
}

Pages::Pages(size_t bytes) : size_(ceil_div(bytes, kHugePage) * kHugePage) {
    mapping_ = {map(size_ + kHugePage), Unmap{size_ + kHugePage}};
    if (!mapping_) throw std::bad_alloc();
    data_ = reinterpret_cast<uint8_t*>(ceil_div(reinterpret_cast<uintptr_t>(mapping_.get()), kHugePage) * kHugePage);
    prefer_huge_pages(data_, size_);
}

void Pages::Unmap::operator()(void* start) const { unmap(start, bytes); }

}  // namespace echodraft::kernels
