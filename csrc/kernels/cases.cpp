#include "cases.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "weights.h"

namespace echodraft::kernels {
namespace {

const uint8_t* bytes_of(const auto& vector) { return reinterpret_cast<const uint8_t*>(vector.data()); }

// Any sign and fraction, between 1/16 and 1 in size.
uint16_t random_half(Random& random) { return static_cast<uint16_t>((random() & 0x8FFF) + 0x2C00); }

std::vector<uint8_t> scattered(const std::vector<uint8_t>& tokens, const std::vector<int64_t>& cells) {
    const size_t bytes = tokens.size() / cells.size();
    std::vector<uint8_t> cache(tokens.size());
    for (size_t token = 0; token < cells.size(); ++token) {
        std::memcpy(&cache[static_cast<size_t>(cells[token]) * bytes], &tokens[token * bytes], bytes);
    }
    return cache;
}

}  // namespace

std::vector<float> random_floats(Random& random, size_t count) {
    std::vector<float> floats(count);
    for (float& number : floats) number = std::uniform_real_distribution<float>(-1, 1)(random);
    return floats;
}

std::vector<uint8_t> random_weights(Random& random, Type type, size_t count) {
    const Format& f = format(type);
    std::vector<uint8_t> bytes(count * f.bytes / f.size);
    const auto put = [&](size_t at, auto value) { std::memcpy(&bytes[at], &value, sizeof value); };
    if (!f.quantised()) {
        const std::vector<float> floats = random_floats(random, count);
        for (size_t i = 0; i < count; ++i) {
            if (type == Type::F32) put(4 * i, floats[i]);
            if (type == Type::F16) put(2 * i, random_half(random));
            if (type == Type::BF16) put(2 * i, static_cast<uint16_t>(std::bit_cast<uint32_t>(floats[i]) >> 16));
        }
        return bytes;
    }
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
    if (type == Type::NVFP4) return bytes;  // any byte is a finite scale
    for (size_t at = f.narrow_at; at < bytes.size(); at += f.bytes) {
        if (type == Type::IQ1_M) {  // the top nibble of the block's scale
            bytes[at + 3] = (bytes[at + 3] & 0x8F) | 0x10;
            continue;
        }
        for (size_t field = 0; field < (type == Type::IQ4_XS ? 1 : f.narrows); ++field) {
            if (type == Type::MXFP4) {
                put(at, static_cast<uint8_t>(random() % 8 ? 120 + random() % 8 : random() % 3));
            } else {
                put(at + 2 * field, static_cast<uint16_t>(random_half(random) - 0x1800));
            }
        }
    }
    return bytes;
}

// The first entry has the highest levels, for tests of overflow.
void invent_codebooks(Random& random) {
    for (size_t index = kTypes - kCodebooks; index < kTypes; ++index) {
        const auto type = static_cast<Type>(index);
        for (size_t number = 0; number < codebook(type).entries; ++number) {
            uint32_t levels = 0;
            for (size_t i = 0; i < codebook(type).width; ++i) {
                const size_t level = number ? random() % codebook(type).levels : codebook(type).levels - 1;
                levels |= static_cast<uint32_t>(level) << nibble_shift(i);
            }
            set_entry(type, number, levels);
        }
    }
}

void run_job(Job& job, size_t workers) {
    constexpr std::align_val_t kAligned{64};
    const auto free = [](uint8_t* bytes) { operator delete(bytes, kAligned); };
    const std::unique_ptr<uint8_t, decltype(free)> scratch(
        static_cast<uint8_t*>(operator new(job.scratch_bytes(), kAligned)));
    std::vector<std::thread> threads;
    for (size_t index = 1; index < workers; ++index) {
        threads.emplace_back([&, index] { job.run({index, workers}, scratch.get()); });
    }
    job.run({0, workers}, scratch.get());
    for (std::thread& thread : threads) thread.join();
}

MatmulCase::MatmulCase(Random& random, Type kind, size_t width, size_t height, size_t rows, size_t count)
    : type(kind),
      columns(width),
      outputs(height),
      experts(count),
      weights(random_weights(random, type, columns * outputs * experts)),
      inputs(random_floats(random, rows * columns)),
      choices(rows) {
    for (int32_t& choice : choices) choice = static_cast<int32_t>(random() % experts);
}

std::vector<float> MatmulCase::run(const Kernels& kernels, size_t workers, bool keeps_packed,
                                   const Tuning& tuning) const {
    const size_t rows = choices.size(), row_bytes = format(type).row_bytes(columns);
    std::vector<float> result(rows * outputs, -1);
    Matrix matrix{weights.data(), false, type, outputs, row_bytes, outputs * row_bytes};
    PackedWeights packed;
    Packing packing;
    if (kernels.multiply && keeps_packed)
        matrix = packed.find({type, weights.data(), columns, outputs, experts, false}, packing);
    run_job(packing, workers);
    const auto routes = std::make_shared<Routes>(Routing{
        {experts > 1 ? const_cast<uint8_t*>(bytes_of(choices)) : nullptr, {1, rows, 1}, {0, sizeof(int32_t), 0}},
        experts});
    routes->sort();
    const std::unique_ptr<Matmul> product =
        plain_matmul(kernels, matrix, columns, Rows::matrix(inputs.data(), rows, columns * sizeof(float)),
                     Rows::matrix(result.data(), rows, outputs * sizeof(float)), workers, routes);
    product->bind(tuning);
    run_job(*product, workers);
    return result;
}

AttentionCase::AttentionCase(Random& random, const Shape& s)
    : shape(s),
      keys(random_weights(random, s.key_type, s.length * s.cache_heads * s.key_size)),
      values(random_weights(random, s.value_type, s.length * s.cache_heads * s.value_size)),
      queries(random_floats(random, s.rows * s.cache_heads * s.group * s.key_size)),
      sinks(random_floats(random, s.sinks ? s.cache_heads * s.group : 0)) {}

std::vector<float> AttentionCase::run(const Kernels& kernels, size_t workers, size_t first, size_t count,
                                      unsigned placement, std::span<const Tree> trees) const {
    const Shape& s = shape;
    std::vector<int64_t> cells(s.length);
    std::iota(cells.begin(), cells.end(), 0);
    std::shuffle(cells.begin(), cells.end(), Random(placement));
    WriteOrder write_order;
    write_order.write(cells);
    std::vector<uint16_t> mask(count * s.length, Mask::kHidden);
    for (size_t row = 0; row < count; ++row) {
        const size_t end = s.length - s.rows + first + row + 1;
        for (size_t token = end - std::min(end, s.window); token < end; ++token) {
            mask[row * s.length + static_cast<size_t>(cells[token])] = 0;
        }
    }
    const Visibility visibility = *find_visibility(
        {bytes_of(mask), s.length, count, 1, 2 * s.length, 0, nullptr, 0, 0, nullptr, false, trees}, write_order);
    const std::vector<uint8_t> key_cache = scattered(keys, cells), value_cache = scattered(values, cells);
    const size_t heads = s.cache_heads * s.group, query_bytes = s.key_size * sizeof(float);
    const size_t key_bytes = keys.size() / s.length, value_bytes = values.size() / s.length;
    std::vector<float> output(count * heads * s.value_size);
    const AttentionLayer layer{.queries = bytes_of(queries) + first * heads * query_bytes,
                               .heads = heads,
                               .slice_rows = count,
                               .head_stride = query_bytes,
                               .row_stride = heads * query_bytes,
                               .slice_stride = 0,
                               .keys = {s.key_type, key_cache.data(), key_bytes, s.key_size},
                               .values = {s.value_type, value_cache.data(), value_bytes, s.value_size},
                               .cache_heads = s.cache_heads,
                               .key_head_stride = key_bytes / s.cache_heads,
                               .value_head_stride = value_bytes / s.cache_heads,
                               .scale = 0.7f,
                               .soft_cap = s.soft_cap,
                               .alibi = s.alibi,
                               .sinks = s.sinks ? sinks.data() : nullptr,
                               .output = output.data()};
    Attention attention(kernels, layer, visibility, workers);
    run_job(attention, workers);
    return output;
}

RecurrenceCase::RecurrenceCase(Random& random, const Shape& s)
    : shape(s),
      width(2 * s.key_heads * s.keys + s.heads * (s.values + 2)),
      rows(random_floats(random, (s.length + 1) * width)),
      taps(random_floats(random, width * s.taps)) {
    for (float& number : rows) number /= 8;  // or the state would grow without bound
}

std::vector<float> RecurrenceCase::run(const Kernels& kernels, size_t workers, unsigned schedule) const {
    const Shape& s = shape;
    Random random(schedule);
    LayerState state({s.heads, s.keys, s.values}, 2), past({s.taps - 1, 0, width}, 2);
    std::vector<float> outputs, convolved;
    for (size_t done = 0, pending = 0; done < s.length;) {
        const size_t accepted = schedule ? std::min<size_t>(s.length - done, 1 + random() % 4) : s.length;
        const size_t rejected = schedule ? random() % 3 : 0,
                     padded = accepted + rejected + (schedule ? random() % 2 : 0);
        const SequenceRows entry{1, accepted + rejected, schedule ? rejected + random() % (accepted + 1) : 0, pending,
                                 done == 0};
        std::vector<float> inputs, output(padded * s.heads * s.values), window((padded + s.taps - 1) * width);
        for (size_t row = 0; row < padded; ++row) {
            std::copy_n(&rows[(row < accepted ? done + row : s.length) * width], width, std::back_inserter(inputs));
        }
        size_t column = 0;
        const auto part = [&](size_t heads, size_t size) {
            column += heads * size;
            return Strided{bytes_of(inputs) + 4 * (column - heads * size), 4 * size, 4 * width, 0};
        };
        const RecurrentLayer layer{part(s.key_heads, s.keys),
                                   part(s.key_heads, s.keys),
                                   part(s.heads, s.values),
                                   s.key_heads,
                                   part(s.heads, 1),
                                   part(s.heads, 1),
                                   s.delta_rule,
                                   padded,
                                   output.data()};
        Recurrence recurrence(kernels, layer, state, {&entry, 1}, workers);
        run_job(recurrence, workers);
        outputs.insert(outputs.end(), output.data(), output.data() + accepted * s.heads * s.values);
        ConvolutionWindow filling({bytes_of(inputs), 0, 4 * width, 0}, padded, past, {&entry, 1}, window.data());
        run_job(filling, workers);
        Convolution convolution({window.data(), taps.data(), width, s.taps, padded, 1, inputs.data()});
        run_job(convolution, workers);
        convolved.insert(convolved.end(), inputs.data(), inputs.data() + accepted * width);
        done += accepted;
        pending = entry.log_start() + entry.drafted - rejected;
        if (schedule && random() % 4 == 0) {
            state.commit(kernels, 1, pending);
            past.commit(kernels, 1, pending);
            pending = 0;
        }
    }
    outputs.insert(outputs.end(), convolved.begin(), convolved.end());
    return outputs;
}

std::vector<uint32_t> run_row_math(const RowMath& math, const std::vector<float>& numbers,
                                   const std::vector<float>& others) {
    const size_t count = numbers.size();
    std::vector<uint32_t> bits;
    const auto run = [&](auto&& function) {
        std::vector<float> changed = numbers;
        function(changed.data());
        for (const float number : changed) bits.push_back(std::bit_cast<uint32_t>(number));
    };
    for (const Arithmetic kind :
         {Arithmetic::kAdd, Arithmetic::kSubtract, Arithmetic::kMultiply, Arithmetic::kDivide}) {
        run([&](float* row) { math.combine(kind, row, others.data(), count); });
        run([&](float* row) { math.combine_with_one(kind, row, others[0], count); });
    }
    using enum Activation;
    for (const Activation kind : {kSilu, kGelu, kRelu, kSigmoid, kTanh, kSoftplus, kExp}) {
        run([&](float* row) { math.gate({kind}, row, others.data(), count); });
    }
    run([&](float* row) { math.gate({kSilu, true, 1.7f, .5f}, row, others.data(), count); });
    for (const Norm kind : {Norm::kRms, Norm::kLayer, Norm::kL2}) {
        run([&](float* row) { math.normalise(kind, 1e-5f, row, count); });
    }
    run([&](float* row) { math.softmax(row, count); });
    for (const bool neighbours : {false, true}) {
        run([&](float* row) { math.rotate(neighbours, row, others.data(), others.data() + count / 2, count / 2); });
    }
    std::vector<uint16_t> halves(count);
    math.to_halves(numbers.data(), halves.data(), count);
    bits.insert(bits.end(), halves.begin(), halves.end());
    return bits;
}

bool passes_self_test(const Kernels& kernels) {
    Random random(0);
    const std::vector<float> numbers = random_floats(random, 107), others = random_floats(random, 107);
    if (run_row_math(kernels.rows, numbers, others) != run_row_math(scalar::kKernels.rows, numbers, others))
        return false;
    for (size_t index = 0; index < kTypes; ++index) {
        const auto type = static_cast<Type>(index);
        const MatmulCase matmul(random, type, std::max(format(type).size, 2 * kBlock), kPanel, 5, 1);
        if (matmul.run(kernels, 1) != matmul.run(scalar::kKernels, 1)) return false;
    }
    for (const Type type : {Type::F16, Type::BF16, Type::Q8_0}) {
        const AttentionCase attention(random,
                                      {type, type, 64, 32, 1, 2, 50, 7, 40, type == Type::F16 ? 0.f : 3.f, true});
        const Tree tree(0, 0, {0, 1, 1, 0, 3, 5});  // its first three rows are a chain
        const std::vector<float> expected = attention.run(scalar::kKernels, 1, 0, 7, 1, {&tree, 1});
        if (attention.run(kernels, 1, 0, 7, 0, {&tree, 1}) != expected) return false;
    }
    const RecurrenceCase recurrence(random, {2, 1, 8, 48, 4, 5, true});
    return recurrence.run(kernels, 1, 1) == recurrence.run(scalar::kKernels, 1, 0);
}

}  // namespace echodraft::kernels
