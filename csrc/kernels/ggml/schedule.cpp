#include "ggml/schedule.h"

#include "ggml/tensors.h"

namespace echodraft::kernels {
namespace {

using namespace ggml;

std::string describe(const Covered& covered) {
    std::string text;
    for (const std::span<Tensor* const> nodes : {covered.prologue, covered.own}) {
        for (const Tensor* node : nodes) {
            if (!text.empty()) text += ' ';
            if (is_matmul(*node)) {
                text += std::string(node->src[0]->name) + ':' + type_name(*node->src[0]);
            } else {
                text += api.op_desc(node);
            }
        }
    }
    return text;
}

}  // namespace

void Schedule::clear() {
    entries_.clear();
    owned_.clear();
    runs_.clear();
    nodes_.clear();
    covered_ = {};
}

void Schedule::add(Job& job, std::optional<size_t> trial) {
    const bool is_small = job.is_small();
    if (is_small && !entries_.empty() && entries_.back().is_small) entries_.back().ends_in_barrier = false;
    entries_.push_back({&job, nullptr, covered_, trial, is_small});
}

void Schedule::add(std::unique_ptr<Job> job) { add(*owned_.emplace_back(std::move(job))); }

void Schedule::leave_to_ggml(Tensor* node) { entries_.push_back({nullptr, node, covered_}); }

std::span<Tensor*> Schedule::finish(bool timed) {
    size_t bytes = 0, begin = 0;
    for (size_t at = 0; at < entries_.size(); ++at) {
        if (const Job* job = entries_[at].job) {
            bytes = std::max(bytes, job->scratch_bytes());
            continue;
        }
        add_run(begin, at);
        nodes_.push_back(entries_[at].node);
        begin = at + 1;
    }
    add_run(begin, entries_.size());
    if (bytes > scratch_.size()) scratch_ = Pages(bytes);
    barrier_.reset();
    timed_ = timed;
    started_ = Clock::now();
    return nodes_;
}

void Schedule::add_run(size_t begin, size_t end) {
    if (begin == end) return;
    const auto enter = [](Tensor*, int index, int count, void* argument) {
        const Run& run = *static_cast<Run*>(argument);
        run.schedule->execute(run, {static_cast<size_t>(index), static_cast<size_t>(count)});
    };
    Run& run = runs_.emplace_back(Run{this, begin, end, {}});
    run.node = api.custom_node(enter, &run);
    nodes_.push_back(&run.node);
}

void Schedule::execute(const Run& run, Worker worker) {
    const bool keeps_time = timed_ && worker.index == 0;
    if (keeps_time && run.begin > 0) entries_[run.begin - 1].ended = Clock::now();
    for (size_t at = run.begin; at < run.end; ++at) {
        Entry& entry = entries_[at];
        if (!entry.is_small) {
            entry.job->run(worker, scratch_.data());
        } else if (worker.index == 0) {
            entry.job->run({0, 1}, scratch_.data());
        }
        // ggml has a barrier of its own after a node.
        if (entry.ends_in_barrier && (at + 1 < run.end || timed_)) barrier_.wait(worker);
        if (keeps_time) entry.ended = Clock::now();
    }
}

// Of several neighbouring nodes of ggml's, the last is given the time of all.
void Schedule::report(std::vector<StepTime>& times) {
    if (!entries_.empty() && !entries_.back().job) entries_.back().ended = Clock::now();
    Clock::time_point previous = started_;
    for (const Entry& entry : entries_) {
        const Clock::time_point ended = std::max(entry.ended, previous);
        std::string ops = describe(entry.covered);
        if (!entry.job) ops = "ggml: " + ops;
        if (ops.empty()) ops = "sorting by expert";
        const size_t barriers = (entry.job ? entry.job->barriers() : 0) + (entry.ends_in_barrier ? 1 : 0);
        times.push_back({ops, barriers, entry.trial, std::chrono::duration<double>(ended - previous).count()});
        previous = ended;
    }
}

}  // namespace echodraft::kernels
