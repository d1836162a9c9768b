#include "ops/recurrence.h"

#include <cmath>

namespace echodraft::kernels {
namespace {

constexpr size_t kChannels = 256;  // a task of the convolution

// A head's part of a row of the log.
struct Logged {
    Logged(LayerState& state, size_t slot, size_t row, size_t head)
        : key(state.logged(slot, row) + head * (state.shape.keys + state.shape.values + 1)),
          delta(key + state.shape.keys),
          decay(delta + state.shape.values) {}
    float *key, *delta, *decay;
};

// Applies pending rows to the strip that starts at value `first`. Returns where the result is.
const float* replay(const Kernels& kernels, LayerState& state, size_t slot, size_t head, size_t first, size_t rows,
                    const float* from, float* to) {
    for (size_t row = 0; row < rows; ++row, from = to) {
        const Logged logged(state, slot, row, head);
        kernels.advance({.from = from,
                         .to = to,
                         .keys = state.shape.keys,
                         .width = std::min(kStrip, state.shape.values - first),
                         .key = logged.key,
                         .values = logged.delta + first,
                         .decay = *logged.decay});
    }
    return from;
}

float* strip_of(const LayerState& state, size_t slot, size_t head, size_t first) {
    return state.state(slot) + (head * state.shape.values + first) * state.shape.keys;
}

// The `index`th of a convolution's last inputs, once the pending rows are counted.
const float* past_input(LayerState& state, size_t slot, size_t pending, size_t index) {
    const size_t kept = state.shape.heads, at = index + pending;
    return at < kept ? state.state(slot) + at * state.shape.values : state.logged(slot, at - kept);
}

// A row's last child goes on in its strip, since no other needs that any more. So a chain needs only one.
std::vector<size_t> assign_spares(const SequenceRows& entry) {
    const size_t committed = entry.rows - entry.drafted;
    std::vector<size_t> last_child(entry.rows), spares(entry.rows);
    for (size_t row = 1; row < entry.rows; ++row) last_child[entry.parent(row)] = row;
    size_t count = 0;
    for (size_t row = committed; row < entry.rows; ++row) {
        const bool takes_over = row > 0 && entry.parent(row) >= committed && last_child[entry.parent(row)] == row;
        spares[row] = takes_over ? spares[entry.parent(row)] : count++;
    }
    return spares;
}

}  // namespace

LayerState::LayerState(const Shape& state_shape, size_t slots)
    : shape(state_shape), states_(slots * shape.state_floats() * sizeof(float)), logs_(slots) {}

float* LayerState::state(size_t slot) const {
    return reinterpret_cast<float*>(states_.data()) + slot * shape.state_floats();
}

void LayerState::make_room(std::span<const SequenceRows> entries) {
    for (const SequenceRows& entry : entries) {
        std::vector<float>& log = logs_[entry.slot];
        const size_t rows = std::max(entry.pending, entry.log_start() + entry.drafted);
        log.resize(std::max(log.size(), rows * shape.logged_floats()));
    }
}

void LayerState::commit(const Kernels& kernels, size_t slot, size_t pending) {
    pending = std::min(pending, logs_[slot].size() / shape.logged_floats());
    if (pending == 0) return;
    const bool is_convolution = shape.keys == 0;
    for (size_t head = 0; head < shape.heads; ++head) {
        if (is_convolution) {
            std::copy_n(past_input(*this, slot, pending, head), shape.values, state(slot) + head * shape.values);
            continue;
        }
        for (size_t first = 0; first < shape.values; first += kStrip) {
            float* strip = strip_of(*this, slot, head, first);
            replay(kernels, *this, slot, head, first, pending, strip, strip);
        }
    }
}

void LayerState::move_logged(const SequenceRows& entry, size_t from, size_t to) {
    const size_t committed = entry.rows - entry.drafted;
    if (to < committed) throw std::invalid_argument("A tree branches only into drafted rows.");
    const auto row = [&](size_t of_pass) { return logged(entry.slot, entry.log_start() + of_pass - committed); };
    std::copy_n(row(from), shape.logged_floats(), row(to));
}

Recurrence::Recurrence(const Kernels& kernels, const RecurrentLayer& layer, LayerState& state,
                       std::span<const SequenceRows> entries, size_t workers)
    : kernels_(kernels), layer_(layer), state_(state), entries_(entries), workers_(workers) {
    state.make_room(entries);
    for (const SequenceRows& entry : entries) {
        for (const size_t spare : spare_of_.emplace_back(assign_spares(entry))) {
            spare_count_ = std::max(spare_count_, spare + 1);
        }
    }
}

void Recurrence::run(Worker worker, uint8_t* scratch) {
    const size_t heads = state_.shape.heads;
    float* spares = reinterpret_cast<float*>(scratch) + worker.index * spare_floats();
    stage_.share(worker, entries_.size() * heads, [&](size_t task) { run_head(task / heads, task % heads, spares); });
}

StateStep Recurrence::step_of(size_t head, size_t row, size_t sequence) const {
    const LayerState::Shape& shape = state_.shape;
    const size_t key_head = layer_.delta_rule ? head % layer_.key_heads : head / (shape.heads / layer_.key_heads);
    const float gate = *layer_.gates.at(head, row, sequence), rate = *layer_.rates.at(head, row, sequence);
    StateStep step{.keys = shape.keys,
                   .key = layer_.keys.at(key_head, row, sequence),
                   .values = layer_.values.at(head, row, sequence),
                   .corrects = layer_.delta_rule,
                   .query = layer_.queries.at(key_head, row, sequence),
                   .output = layer_.output + ((sequence * layer_.rows + row) * shape.heads + head) * shape.values};
    if (layer_.delta_rule) {
        step.rate = rate;
        step.decay = gate;
        step.scale = 1 / std::sqrt(static_cast<float>(shape.keys));
    } else {
        step.rate = gate;
        kernels_.rows.activate(Activation::kSoftplus, &step.rate, 1);
        step.decay = step.rate * rate;
    }
    kernels_.rows.activate(Activation::kExp, &step.decay, 1);
    return step;
}

void Recurrence::run_head(size_t sequence, size_t head, float* spares) const {
    const SequenceRows& entry = entries_[sequence];
    const LayerState::Shape& shape = state_.shape;
    const size_t committed = entry.rows - entry.drafted;
    const auto log_of = [&](size_t row) {
        return Logged(state_, entry.slot, entry.log_start() + row - committed, head);
    };
    if (entry.fresh) std::fill_n(strip_of(state_, entry.slot, head, 0), shape.keys * shape.values, 0.f);
    for (size_t first = 0; first < shape.values; first += kStrip) {
        float* strip = strip_of(state_, entry.slot, head, first);
        const float* before =
            replay(kernels_, state_, entry.slot, head, first, entry.pending, strip, entry.commits() ? strip : spares);
        const auto after = [&](size_t row) {
            return row < committed ? strip : spares + spare_of_[sequence][row] * shape.keys * kStrip;
        };
        for (size_t row = 0; row < entry.rows; ++row) {
            StateStep step = step_of(head, row, sequence);
            step.from = row == 0 ? before : after(entry.parent(row));
            step.to = after(row);
            step.width = std::min(kStrip, shape.values - first);
            step.values += first;
            step.output += first;
            if (row >= committed) step.delta = log_of(row).delta + first;
            if (row == 0) step.later = strip + shape.keys * step.width;
            kernels_.advance(step);
        }
    }
    // Only now, since every strip has needed the keys that these replace.
    for (size_t row = committed; row < entry.rows; ++row) {
        const StateStep step = step_of(head, row, sequence);
        std::copy_n(step.key, shape.keys, log_of(row).key);
        *log_of(row).decay = step.decay;
    }
    for (size_t row = entry.rows; row < layer_.rows; ++row) {
        std::fill_n(step_of(head, row, sequence).output, shape.values, 0.f);
    }
}

ConvolutionWindow::ConvolutionWindow(const Strided& inputs, size_t rows, LayerState& state,
                                     std::span<const SequenceRows> entries, float* window)
    : inputs_(inputs), rows_(rows), state_(state), entries_(entries), window_(window) {
    state.make_room(entries);
}

void ConvolutionWindow::run(Worker worker, uint8_t*) {
    const size_t kept = state_.shape.heads, channels = state_.shape.values, pieces = ceil_div(channels, kChannels);
    stage_.share(worker, entries_.size() * pieces, [&](size_t task) {
        const size_t sequence = task / pieces, first = task % pieces * kChannels;
        const SequenceRows& entry = entries_[sequence];
        const size_t count = std::min(kChannels, channels - first), committed = entry.rows - entry.drafted;
        const auto line = [&](size_t row) { return window_ + (sequence * (kept + rows_) + row) * channels; };
        const auto copy = [&](const float* from, float* to) { std::copy_n(from + first, count, to + first); };
        for (size_t row = 0; row < kept; ++row) {
            if (entry.fresh) std::fill_n(state_.state(entry.slot) + row * channels + first, count, 0.f);
            copy(past_input(state_, entry.slot, entry.pending, row), line(row));
        }
        for (size_t row = 0; row < rows_; ++row) copy(inputs_.at(0, row, sequence), line(kept + row));
        if (entry.commits()) {
            for (size_t row = 0; row < kept; ++row) {
                copy(line(committed + row), state_.state(entry.slot) + row * channels);
            }
        }
        for (size_t row = 0; row < entry.drafted; ++row) {
            copy(line(kept + committed + row), state_.logged(entry.slot, entry.log_start() + row));
        }
    });
}

// Plain loops, with no fused multiply-add, so that whatever the compiler makes of them gives the same bits.
void Convolution::run(Worker worker, uint8_t*) {
    const Layer& l = layer_;
    stage_.share(worker, ceil_div(l.channels, kChannels), [&](size_t piece) {
        const size_t first = piece * kChannels, count = std::min(kChannels, l.channels - first);
        float transposed[kMostTaps][kChannels];
        for (size_t tap = 0; tap < l.taps; ++tap) {
            for (size_t c = 0; c < count; ++c) transposed[tap][c] = l.weights[(first + c) * l.taps + tap];
        }
        for (size_t row = 0; row < l.sequences * l.rows; ++row) {
            const size_t sequence = row / l.rows, kept = l.taps - 1;
            const float* window = l.window + sequence * (kept + l.rows) * l.channels + first;
            size_t lines[kMostTaps];  // of the window: the row's own is the last, after those of its ancestors
            lines[kept] = kept + row % l.rows;
            for (size_t tap = kept; tap > 0; --tap) {
                const bool has_parent = !l.entries.empty() && lines[tap] > kept;
                lines[tap - 1] = has_parent ? kept + l.entries[sequence].parent(lines[tap] - kept) : lines[tap] - 1;
            }
            float* sums = l.output + row * l.channels + first;
            std::fill_n(sums, count, 0.f);
            for (size_t tap = 0; tap < l.taps; ++tap) {
                const float* input = window + lines[tap] * l.channels;
                for (size_t c = 0; c < count; ++c) sums[c] += input[c] * transposed[tap][c];
            }
        }
    });
}

}  // namespace echodraft::kernels
