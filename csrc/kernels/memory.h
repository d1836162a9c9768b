// Memory on huge pages, since streaming weights through 4 KiB pages spends much of its time on address translation.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <new>

#include "formats.h"

namespace echodraft::kernels {

inline size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// Gives the system advice on the whole pages within a range. Returns whether it took any.
inline bool advise(const void* start, size_t bytes, int advice) {
    const size_t page = page_bytes(), address = reinterpret_cast<uintptr_t>(start);
    const size_t first = ceil_div(address, page) * page, last = (address + bytes) / page * page;
    return first < last && madvise(reinterpret_cast<void*>(first), last - first, advice) == 0;
}

inline void prefer_huge_pages([[maybe_unused]] const void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    advise(start, bytes, MADV_HUGEPAGE);
#endif
}

// Zeroed memory that takes room only as it is touched.
class Pages {
public:
    Pages() = default;
    explicit Pages(size_t bytes) : size_(ceil_div(bytes, kHugePage) * kHugePage) {
        void* start = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED) throw std::bad_alloc();
        mapping_ = {start, Unmap{size_ + kHugePage}};
        data_ = reinterpret_cast<uint8_t*>(ceil_div(reinterpret_cast<uintptr_t>(start), kHugePage) * kHugePage);
        prefer_huge_pages(data_, size_);
    }

    uint8_t* data() const { return data_; }
    size_t size() const { return size_; }

private:
    static constexpr size_t kHugePage = 2 << 20;
    struct Unmap {
        size_t bytes;
        void operator()(void* start) const { munmap(start, bytes); }
    };

    size_t size_ = 0;
    std::unique_ptr<void, Unmap> mapping_{nullptr, Unmap{0}};
    uint8_t* data_ = nullptr;
};

}  // namespace echodraft::kernels
