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
    // Whether one worker can do it in about the time that a barrier takes.
    virtual bool is_small() const { return false; }
    // How often the workers wait for each other within it.
    virtual size_t barriers() const { return 0; }
    // Every worker calls this once. It neither allocates nor throws.
    virtual void run(Worker worker, uint8_t* scratch) = 0;
};

template <class Condition>
void wait_until(Condition&& condition) {
    constexpr unsigned kSpins = 400;
    for (unsigned spins = 0; !condition(); ++spins) {
        if (spins >= kSpins) {
            std::this_thread::yield();  // threads may outnumber the cores
            continue;
        }
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
}

// A spinning barrier. OpenMP's makes a system call each time.
class Barrier {
public:
    void wait(Worker worker) {
        const size_t arrival = arrivals_.fetch_add(1, std::memory_order_acq_rel);
        const size_t last = (arrival / worker.count + 1) * worker.count;
        wait_until([&] { return arrivals_.load(std::memory_order_acquire) >= last; });
    }

    // Needed before the number of workers changes.
    void reset() { arrivals_.store(0, std::memory_order_relaxed); }

private:
    std::atomic<size_t> arrivals_ = 0;
};

// One step of a job: a number of tasks, any of which any worker can do with the same result.
class Stage {
public:
    // Two thirds of the tasks are dealt out evenly, with no traffic between cores. The rest are claimed in
    // shrinking runs, so that a core of half the speed takes fewer and all finish together. `run` gets each run's
    // bounds.
    template <class Run>
    void share_runs(Worker worker, size_t tasks, Run&& run) {
        if (worker.count == 1) {
            run(0, tasks);
            return;
        }
        const size_t dealt = 2 * tasks / (3 * worker.count), pooled = dealt * worker.count;
        size_t begin = worker.index * dealt, end = begin + dealt;
        while (true) {
            run(begin, end);
            const size_t seen = pooled + claimed_.load(std::memory_order_relaxed);
            if (seen >= tasks) break;
            const size_t size = ceil_div(2 * (tasks - seen), 3 * worker.count);
            begin = std::min(tasks, pooled + claimed_.fetch_add(size, std::memory_order_relaxed));
            end = std::min(tasks, begin + size);
        }
    }

    template <class Task>
    void share(Worker worker, size_t tasks, Task&& task) {
        share_runs(worker, tasks, [&](size_t begin, size_t end) {
            for (; begin < end; ++begin) task(begin);
        });
    }

    // Needed before it is shared out again.
    void reset() { claimed_.store(0, std::memory_order_relaxed); }

private:
    std::atomic<size_t> claimed_ = 0;
};

}  // namespace echodraft::kernels
