// Memory on huge pages, since streaming weights through 4 KiB pages spends much of its time on address translation.
#pragma once

#include <memory>

#include "formats.h"

namespace echodraft::kernels {

size_t page_bytes();
// Gives back to the system the whole pages within a range. Returns whether it took any.
bool release_pages(const void* start, size_t bytes);
void prefer_huge_pages(const void* start, size_t bytes);

// Zeroed memory that takes room only as it is touched.
class Pages {
public:
    Pages() = default;
    explicit Pages(size_t bytes);

    uint8_t* data() const { return data_; }
    size_t size() const { return size_; }

private:
    struct Unmap {
        size_t bytes;
        void operator()(void* start) const;
    };

    size_t size_ = 0;
    std::unique_ptr<void, Unmap> mapping_{nullptr, Unmap{0}};
    uint8_t* data_ = nullptr;
};

}  // namespace echodraft::kernels
