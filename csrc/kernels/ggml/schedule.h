// One pass's work in order: our jobs, and the nodes that are left to ggml.
//
// Each run of jobs becomes one custom node, so it runs on ggml's own threads, with a barrier between its jobs.
#pragma once

#include <chrono>
#include <deque>

#include "ggml/control.h"

namespace echodraft::kernels {

// The nodes that a step stands for, by which a profile names it.
struct Covered {
    std::span<ggml::Tensor* const> prologue{}, own{};
};

class Schedule {
public:
    void clear();
    // What is added from here on stands for these nodes.
    void cover(const Covered& nodes) { covered_ = nodes; }
    void add(Job& job, std::optional<size_t> trial = {});
    void add(std::unique_ptr<Job> job);
    void leave_to_ggml(ggml::Tensor* node);

    // Returns the nodes for ggml to compute.
    std::span<ggml::Tensor*> finish(bool timed);
    // Once they have been computed, appends the time of each step.
    void report(std::vector<StepTime>& times);

private:
    using Clock = std::chrono::steady_clock;

    struct Entry {
        Job* job;  // null for a node of ggml's
        ggml::Tensor* node;
        Covered covered;
        std::optional<size_t> trial{};
        bool is_small = false;  // the first worker does it alone, and goes straight on if the next is small too
        bool ends_in_barrier = true;
        Clock::time_point ended{};
    };

    struct Run {
        Schedule* schedule;
        size_t begin, end;
        ggml::Tensor node;
    };

    void add_run(size_t begin, size_t end);
    void execute(const Run& run, Worker worker);

    std::vector<Entry> entries_;
    std::vector<std::unique_ptr<Job>> owned_;
    Covered covered_;
    std::deque<Run> runs_;
    std::vector<ggml::Tensor*> nodes_;
    Pages scratch_;
    bool timed_ = false;
    Clock::time_point started_;
    alignas(kCacheLine) Barrier barrier_;
};

}  // namespace echodraft::kernels
