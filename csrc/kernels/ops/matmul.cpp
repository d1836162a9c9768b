#include "ops/matmul.h"

#include <cstring>
#include <numeric>

#include "ops/rows/copying.h"

namespace echodraft::kernels {
namespace {

// Past a few dozen rows, reading the weights again for the next batch hides under the arithmetic.
constexpr size_t kFewestBatchRows = 24;
// Streams start afresh in each tile, so with few rows it is wide. With many, it must leave the inputs room in the
// cache.
constexpr size_t kTileNumbers = 4096, kNarrowestTile = 128;

size_t block_bytes(Type type) { return format(type).quantised() ? sizeof(Quantised) : kBlock * sizeof(float); }

}  // namespace

bool same_input(Type a, Type b) {
    if (has_whole_scales(a) != has_whole_scales(b)) return false;
    if (!has_whole_scales(a)) return format(a).group == format(b).group && format(a).zero == format(b).zero;
    return bounds_quads(a) == bounds_quads(b) && bounds_octets(a) == bounds_octets(b);
}

Matmul::Matmul(const Kernels& kernels, Input input, std::shared_ptr<Routes> routes, std::vector<Output> outputs,
               size_t workers, std::optional<RowKernels> unpacked)
    : kernels_(kernels),
      input_(std::move(input)),
      routes_(std::move(routes)),
      outputs_(std::move(outputs)),
      workers_(workers),
      unpacked_(unpacked) {
    row_bytes_ = unpacked_ ? whole_lines(unpacked_->converted_bytes)
                           : input_.columns / kBlock * block_bytes(outputs_[0].matrix.type);
    const bool needs_whole_rows = unpacked_ || kPieceBlocks * kBlock % input_.prologue->granule() != 0;
    piece_columns_ = needs_whole_rows ? input_.columns : kPieceBlocks * kBlock;
    const auto make_room = [&](const Matrix& matrix, const Chain& chain) {
        unit_ = std::lcm(unit_, chain.granule());
        if (!matrix.packed && !unpacked_) panel_bytes_ = std::max(panel_bytes_, whole_lines(kPanel * matrix.stride));
    };
    for (const Output& output : outputs_) {
        make_room(output.matrix, output.epilogue);
        if (!output.gating) continue;
        make_room(output.matrix, output.gating->after_gate);
        make_room(output.gating->up, output.gating->after_up);
    }
    for (const Output& output : outputs_) units_ += ceil_div(output.matrix.outputs, unit_);
    tile_outputs_ = round_up(std::max(kTileNumbers / routes_->tokens(), kNarrowestTile), unit_);
}

void Matmul::bind(const Tuning& tuning, const uint8_t* padding) {
    tuning_ = tuning;
    const size_t inputs = routes_->rows() / input_.repeats * input_.columns;
    converts_privately_ = !input_.overwritten && inputs <= tuning.private_inputs;
    converting_.reset();
    multiplying_.reset();
    converted_.reset();
    if (routes_->are_chosen()) return;
    routes_->bind(std::clamp(tuning.batch_bytes / row_bytes_, kFewestBatchRows, kMostBatchRows), padding);
    routes_->sort();
}

// Rows that were a power of two apart would push each other out of the cache.
size_t Matmul::tile_stride() const { return tile_outputs_ + kCacheLine / sizeof(float); }

size_t Matmul::tile_bytes() const { return std::min(routes_->rows(), kMostBatchRows) * tile_stride() * sizeof(float); }

size_t Matmul::workspace_bytes() const {
    return input_bytes() - shared_bytes() + whole_lines(piece_columns_ * sizeof(float)) + 2 * tile_bytes() +
           panel_bytes_;
}

Matmul::Workspace Matmul::workspace(Worker worker, uint8_t* scratch) const {
    uint8_t* const own = scratch + shared_bytes() + worker.index * workspace_bytes();
    uint8_t* const row = own + input_bytes() - shared_bytes();
    uint8_t* const tile = row + whole_lines(piece_columns_ * sizeof(float));
    const auto floats = [](uint8_t* bytes) { return reinterpret_cast<float*>(bytes); };
    return {converts_privately_ ? own : scratch, floats(row), floats(tile), floats(tile + tile_bytes()),
            tile + 2 * tile_bytes()};
}

void Matmul::run(Worker worker, uint8_t* scratch) {
    const Workspace space = workspace(worker, scratch);
    const size_t rows = routes_->rows() / input_.repeats, pieces = ceil_div(input_.columns, piece_columns_);
    const auto convert_piece = [&](size_t task) { convert(task % rows, task / rows * piece_columns_, space); };
    if (converts_privately_) {
        for (size_t task = 0; task < rows * pieces; ++task) convert_piece(task);
    } else {
        converting_.share(worker, rows * pieces, convert_piece);
        converted_.wait(worker);
    }
    multiplying_.share_runs(worker, routes_->batches().size() * units_,
                            [&](size_t begin, size_t end) { multiply(begin, end, space); });
}

// Converts a piece of a row of input once, and gives a copy to each batch that uses it.
void Matmul::convert(size_t row, size_t first_column, const Workspace& space) const {
    const size_t columns = std::min(piece_columns_, input_.columns - first_column), blocks = columns / kBlock;
    const Type type = outputs_[0].matrix.type;
    const size_t bytes = block_bytes(type);
    input_.prologue->apply(kernels_.rows, space.row, row * input_.columns + first_column, columns);
    const uint8_t* source = format(type).quantised() ? nullptr : reinterpret_cast<const uint8_t*>(space.row);
    size_t source_stride = bytes;
    for (size_t use = row * input_.repeats; use < (row + 1) * input_.repeats; ++use) {
        const Routes::Place place = routes_->place(use);
        const Batch& batch = routes_->batches()[place.batch];
        if (routes_->is_unused(batch)) continue;
        uint8_t* const inputs = space.inputs + batch.first * row_bytes_;
        if (unpacked_) {
            unpacked_->convert(space.row, inputs + place.offset * row_bytes_, static_cast<int64_t>(columns));
            continue;
        }
        const size_t stride = batch.count * bytes;
        uint8_t* const target = inputs + first_column / kBlock * stride + place.offset * bytes;
        if (source) {
            for (size_t block = 0; block < blocks; ++block) {
                std::memcpy(target + block * stride, source + block * source_stride, bytes);
            }
            continue;
        }
        for (size_t block = 0; block < blocks; block += kPieceBlocks) {
            kernels_.quantise(type, space.row + block * kBlock, std::min(kPieceBlocks, blocks - block),
                              reinterpret_cast<Quantised*>(target + block * stride), batch.count);
        }
        source = target;
        source_stride = stride;
    }
}

// The tasks are each batch's units of outputs, through all the matrices.
void Matmul::multiply(size_t begin, size_t end, const Workspace& space) const {
    while (begin < end) {
        const Output* output = outputs_.data();
        size_t unit = begin % units_;
        for (; unit * unit_ >= output->matrix.outputs; ++output) unit -= ceil_div(output->matrix.outputs, unit_);
        const size_t first = unit * unit_;
        const size_t count = std::min({(end - begin) * unit_, tile_outputs_, output->matrix.outputs - first});
        compute_tile(routes_->batches()[begin / units_], *output, first, count, space);
        begin += ceil_div(count, unit_);
    }
}

// Takes `count` outputs from `first` on through their product and their epilogue.
void Matmul::compute_tile(const Batch& batch, const Output& output, size_t first, size_t count,
                          const Workspace& space) const {
    const RowMath& math = kernels_.rows;
    multiply_tile(batch, output.matrix, first, count, space, space.tile);
    if (output.gating) multiply_tile(batch, output.gating->up, first, count, space, space.up_tile);
    for (size_t r = 0; r < batch.count; ++r) {
        float* const numbers = space.tile + r * tile_stride();
        const size_t start = routes_->row(batch, r) * output.matrix.outputs + first;
        if (output.gating) {
            float* const ups = space.up_tile + r * tile_stride();
            output.gating->after_gate.apply(math, numbers, start, count);
            output.gating->after_up.apply(math, ups, start, count);
            math.gate(output.gating->glu, numbers, ups, count);
        }
        output.epilogue.apply(math, numbers, start, count);
    }
}

void Matmul::multiply_tile(const Batch& batch, const Matrix& matrix, size_t first, size_t count, const Workspace& space,
                           float* tile) const {
    if (routes_->is_unused(batch)) {
        std::fill_n(tile, batch.count * tile_stride(), 0.f);
        return;
    }
    if (!unpacked_) {
        multiply_panels(batch, matrix, first, count, space, tile);
        return;
    }
    const auto columns = static_cast<int>(input_.columns);
    for (size_t output = 0; output < count; ++output) {
        const uint8_t* weights = matrix.data + batch.expert * matrix.expert_stride + (first + output) * matrix.stride;
        for (size_t r = 0; r < batch.count; ++r) {
            const uint8_t* inputs = space.inputs + (batch.first + r) * row_bytes_;
            unpacked_->dot(columns, tile + r * tile_stride() + output, 0, weights, 0, inputs, 0, 1);
        }
    }
}

// The tile's panels are cut into a few runs, which advance side by side. Each is one unbroken stream from memory.
void Matmul::multiply_panels(const Batch& batch, const Matrix& matrix, size_t first, size_t count,
                             const Workspace& space, float* tile) const {
    const Prefetch& prefetch = batch.count <= Tuning::kFewRows ? tuning_.few_rows : tuning_.many_rows;
    const size_t stride = matrix.packed ? matrix.stride : kPanel * matrix.stride, panel_count = ceil_div(count, kPanel);
    const uint8_t* weights = matrix.data + batch.expert * matrix.expert_stride + first / kPanel * stride;
    const size_t most_streams = matrix.packed ? std::min(prefetch.streams, kMostBatchRows / batch.count) : 1;
    const size_t length = ceil_div(panel_count, most_streams);
    alignas(kCacheLine) float sums[kMostBatchRows][kPanel];
    for (size_t step = 0; step < length; ++step) {
        const size_t streams = ceil_div(panel_count - step, length);
        Panels panels{weights + step * stride, streams,           length * stride,
                      input_.columns / kBlock, prefetch.distance, prefetch.level};
        if (!matrix.packed) {
            pack_panel(matrix.type, panels.first, std::min(kPanel, count - step * kPanel), input_.columns, space.panel);
            panels.first = space.panel;
        }
        kernels_.multiply(matrix.type, panels, space.inputs + batch.first * row_bytes_, batch.count, sums[0]);
        for (size_t stream = 0; stream < streams; ++stream) {
            float* const target = tile + (stream * length + step) * kPanel;
            for (size_t r = 0; r < batch.count; ++r) {
                std::memcpy(target + r * tile_stride(), sums[stream * batch.count + r], sizeof *sums);
            }
        }
    }
}

std::unique_ptr<Matmul> plain_matmul(const Kernels& kernels, const Matrix& matrix, size_t columns, const Rows& inputs,
                                     const Rows& results, size_t workers, std::shared_ptr<Routes> routes) {
    if (!routes) routes = std::make_shared<Routes>(Routing{Rows::matrix(nullptr, inputs.count(), 0)});
    const auto prologue = std::make_shared<Chain>();
    prologue->add(std::make_unique<Load>(columns, inputs));
    std::vector<Matmul::Output> outputs(1);
    outputs[0].matrix = matrix;
    outputs[0].epilogue.add(std::make_unique<Store>(matrix.outputs, results));
    std::optional<RowKernels> unpacked;
    if (!kernels.multiply) unpacked = scalar::row_kernels(matrix.type, columns);
    return std::make_unique<Matmul>(kernels, Matmul::Input{prologue, columns}, std::move(routes), std::move(outputs),
                                    workers, unpacked);
}

}  // namespace echodraft::kernels
