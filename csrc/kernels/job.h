// Work that all threads of a pass enter together and share out among themselves.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "formats.h"

namespace echodraft::kernels {

struct Worker {
    size_t index, count;
};

class Job {
public:
    virtual ~Job() = default;
    // Bytes that `run` needs. Jobs run one after another, so they use the same memory.
    virtual size_t scratch_bytes() const { return 0; }
    // Every worker calls this once. It neither allocates nor throws.
    virtual void run(Worker worker, uint8_t* scratch) = 0;
};

// One step of a job: a number of tasks, any of which any worker can do with the same result.
class Stage {
public:
    // Two thirds of the tasks are dealt out evenly, which needs no word between cores. The rest are claimed in
    // shrinking runs, so that a core of half the speed takes fewer and all finish together. `run` gets each run's
    // bounds.
    template <class Run>
    void share_runs(Worker worker, size_t tasks, Run&& run) {
        const size_t dealt = 2 * tasks / (3 * worker.count), pooled = dealt * worker.count;
        size_t begin = worker.index * dealt, end = begin + dealt, finished = 0;
        while (true) {
            finished += end - begin;
            run(begin, end);
            const size_t seen = pooled + claimed_.load(std::memory_order_relaxed);
            if (seen >= tasks) break;
            const size_t size = ceil_div(2 * (tasks - seen), 3 * worker.count);
            begin = std::min(tasks, pooled + claimed_.fetch_add(size, std::memory_order_relaxed));
            end = std::min(tasks, begin + size);
        }
        if (finished) finished_.fetch_add(finished, std::memory_order_release);
    }

    template <class Task>
    void share(Worker worker, size_t tasks, Task&& task) {
        share_runs(worker, tasks, [&](size_t begin, size_t end) {
            for (; begin < end; ++begin) task(begin);
        });
    }

    // Shares the tasks, and returns when all are done, by whichever worker.
    template <class Task>
    void complete(Worker worker, size_t tasks, Task&& task) {
        share(worker, tasks, task);
        for (unsigned spins = 0; finished_.load(std::memory_order_acquire) < tasks; ++spins) {
            spins < kSpins ? relax() : std::this_thread::yield();  // threads may outnumber the cores
        }
    }

private:
    static constexpr unsigned kSpins = 400;

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    std::atomic<size_t> claimed_ = 0, finished_ = 0;
};

}  // namespace echodraft::kernels
