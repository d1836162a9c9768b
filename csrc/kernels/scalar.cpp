// The scalar reference: slow, plain, and the definition of every kernel's result. It reads weights as the file has
// them, so comparing with it tests the packing too.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "kernels.h"

namespace echodraft::kernels::scalar {
namespace {

#include "simd/row_math.h"

template <class Number>
Number read(const uint8_t* at) {
    Number number;
    std::memcpy(&number, at, sizeof number);
    return number;
}

float half(uint32_t bits) {
    const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size;
    if (exponent == 0) {  // subnormal
        size = static_cast<float>(fraction) * 0x1p-24f;
    } else if (exponent == 31) {  // infinite, or not a number
        size = std::bit_cast<float>(0x7F800000 | fraction << 13);
    } else {
        size = std::bit_cast<float>((exponent + 112) << 23 | fraction << 13);
    }
    return bits >> 15 ? -size : size;
}

float half(const uint8_t* at) { return half(read<uint16_t>(at)); }

float halved_e4m3(int bits) {
    const int exponent = bits >> 3 & 15, fraction = bits == 0x7F ? 0 : (bits & 7) + (exponent ? 8 : 0);
    return std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - 11);
}

struct Weight {
    int code;
    float scale;
    float minimum = 0;
    int scale_steps = 1, minimum_steps = 1;  // whole numbers, by which the two are multiplied
};

// Of 32 weights in 16 bytes, the first half have the low nibbles.
int nibble(const uint8_t* bytes, size_t i) { return bytes[i % 16] >> 4 * (i / 16) & 15; }

// Q2_K and Q3_K keep two bits of each weight, and Q6_K its top two, in runs of 32 bytes for each 128 weights.
int two_bits(const uint8_t* bytes, size_t i) { return bytes[i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3; }

int one_bit(const uint8_t* bytes, size_t i) { return bytes[i % 32] >> i / 32 & 1; }

Weight k_quant(const uint8_t* block, const uint8_t* nibbles, int fifth_bit, size_t i) {
    const uint8_t* six_bit = block + 4;
    const size_t j = i / 32;
    const int scale = j < 4 ? six_bit[j] & 63 : (six_bit[j + 4] & 15) | six_bit[j - 4] >> 6 << 4;
    const int minimum = j < 4 ? six_bit[j + 4] & 63 : six_bit[j + 4] >> 4 | six_bit[j] >> 6 << 4;
    const int code = (nibbles[j / 2 * 32 + i % 32] >> 4 * (j % 2) & 15) | fifth_bit << 4;
    return {code, half(block), -half(block + 2), scale, minimum};
}

Weight from_codebook(Type type, const uint8_t* block, size_t i) {
    const CodedGroup group = read_group(type, block, i / kBlock);
    const size_t at = i % kBlock, width = codebook(type).width;
    const uint32_t levels = codebook_entries[codebook_index(type)][group.entries[at / width]];
    const uint32_t level = levels >> nibble_shift(at % width) & 7, negative = group.signs[at / 8] >> at % 8 & 1;
    return {codebook(type).codes[level + 8 * negative], group_scale(type, block, 0), 0, 2 * group.scales[at / 16] + 1};
}

Weight decode(Type type, const uint8_t* row, size_t column) {
    const uint8_t* b = row + format(type).row_bytes(column);
    const size_t i = column % format(type).size, sixteenth = i / 16;
    switch (type) {
        case Type::Q8_0:
            return {b[2 + i] ^ 0x80, half(b)};
        case Type::Q4_0:
            return {nibble(b + 2, i), half(b)};
        case Type::Q4_1:
            return {nibble(b + 4, i), half(b), half(b + 2)};
        case Type::Q5_0:
            return {nibble(b + 6, i) | (b[2 + i / 8] >> i % 8 & 1) << 4, half(b)};
        case Type::Q5_1:
            return {nibble(b + 8, i) | (b[4 + i / 8] >> i % 8 & 1) << 4, half(b), half(b + 2)};
        case Type::IQ4_NL:
            return {kIq4Codes[nibble(b + 2, i)], half(b)};
        case Type::MXFP4:
            return {kFp4Codes[nibble(b + 1, i)], std::ldexp(1.f, b[0] - 128)};
        case Type::NVFP4:
            return {kFp4Codes[b[4 + 8 * sixteenth + i % 8] >> 4 * (i / 8 % 2) & 15], halved_e4m3(b[sixteenth])};
        case Type::Q2_K:
            return {two_bits(b + 16, i), half(b + 80), -half(b + 82), b[sixteenth] & 15, b[sixteenth] >> 4};
        case Type::Q3_K: {
            const int low = b[96 + sixteenth % 8] >> 4 * (sixteenth / 8) & 15;
            const int high = b[104 + sixteenth % 4] >> 2 * (sixteenth / 4) & 3;
            return {two_bits(b + 32, i) | one_bit(b, i) << 2, half(b + 108), 0, (low | high << 4) - 32};
        }
        case Type::Q4_K:
            return k_quant(b, b + 16, 0, i);
        case Type::Q5_K:
            return k_quant(b, b + 48, one_bit(b + 16, i), i);
        case Type::Q6_K: {
            const int low = b[i / 128 * 64 + i % 64] >> 4 * (i / 64 % 2) & 15;
            return {low | two_bits(b + 128, i) << 4, half(b + 208), 0, read<int8_t>(b + 192 + sixteenth)};
        }
        case Type::IQ4_XS: {
            const size_t j = i / 32;
            const int scale = (b[4 + j / 2] >> 4 * (j % 2) & 15) | (read<uint16_t>(b + 2) >> 2 * j & 3) << 4;
            return {kIq4Codes[nibble(b + 8 + 16 * j, i % 32)], half(b), 0, scale - 32};
        }
        default:
            return from_codebook(type, b, i);
    }
}

float octet_size(const float* first) {
    float sizes[2] = {}, sums[2] = {};
    for (const size_t i : {0u, 1u, 4u, 5u, 8u, 9u, 12u, 13u}) {
        sizes[i % 2] += std::fabs(first[i]);
        sums[i % 2] += first[i];
    }
    return sizes[0] + sizes[1] + std::fabs(sums[0] + sums[1]);
}

// The sums of pairs are left out, since nothing here needs them.
void quantise(Type type, const float* row, size_t blocks, Quantised* output, size_t stride) {
    const Format& f = format(type);
    const size_t sharing = has_whole_scales(type) ? kWholeParts : 1;
    for (size_t block = 0; block < blocks; ++block, output += stride) {
        float largest = 0;
        for (size_t i = block / sharing * sharing * kBlock, end = i + sharing * kBlock; i < end; ++i) {
            largest = std::max({largest, std::fabs(row[i]), std::fabs(row[i] + row[i ^ 1])});
            const float a = row[i], b = row[i ^ 1], c = row[i ^ 16], d = row[i ^ 17];
            const float twice =
                (std::fabs(a) + std::fabs(c)) + (std::fabs(b) + std::fabs(d)) + std::fabs((a + c) + (b + d));
            if (bounds_quads(type)) largest = std::max(largest, twice * kQuadWeight);
            if (bounds_octets(type))
                largest = std::max(largest, octet_size(row + i / 16 * 16 + (i & 2)) * kOctetWeight);
        }
        const float inverse = largest > kSmallestScaled ? 127 / largest : 0;
        int sums[2] = {};
        for (size_t i = 0; i < kBlock; ++i) {
            output->codes[i] = static_cast<int8_t>(std::lrint(row[block * kBlock + i] * inverse));
            sums[i / f.group] += output->codes[i];
        }
        output->scale = largest * (1.f / 127);
        for (size_t group = 0; group < 2; ++group) {
            output->offsets[group] = static_cast<float>(sums[group] * (f.zero ? -f.zero : 1)) * output->scale;
        }
        output->total = sums[0] + sums[1];
    }
}

float dot_whole_blocks(Type type, const uint8_t* weights, const Quantised* inputs, size_t columns) {
    float sum = 0;
    for (size_t start = 0; start < columns; start += kWholeBlock) {
        int products = 0, minimums = 0;
        for (size_t i = start; i < start + kWholeBlock; ++i) {
            const Weight weight = decode(type, weights, i);
            products += weight.scale_steps * (weight.code - format(type).zero) * inputs[i / kBlock].codes[i % kBlock];
            minimums += weight.minimum_steps * inputs[i / kBlock].codes[i % kBlock];
        }
        const Weight first = decode(type, weights, start);
        const float scale = inputs[start / kBlock].scale;
        sum = std::fma(static_cast<float>(products) * scale, first.scale, sum);
        if (!format(type).zero) sum = std::fma(static_cast<float>(minimums) * scale, first.minimum, sum);
    }
    return sum;
}

float dot(Type type, const uint8_t* weights, const Quantised* inputs, size_t columns) {
    if (has_whole_scales(type)) return dot_whole_blocks(type, weights, inputs, columns);
    const Format& f = format(type);
    float sum = 0;
    for (size_t start = 0; start < columns; start += f.group) {
        const Quantised& input = inputs[start / kBlock];
        int products = 0;
        for (size_t i = start; i < start + f.group; ++i) {
            products += decode(type, weights, i).code * input.codes[i % kBlock];
        }
        const Weight first = decode(type, weights, start);
        const float exact = static_cast<float>(products), offset = input.offsets[start % kBlock / f.group];
        sum = f.zero ? std::fma(std::fma(exact, input.scale, offset), first.scale, sum)
                     : std::fma(first.minimum, offset, std::fma(exact * input.scale, first.scale, sum));
    }
    return sum;
}

float dot(Type type, const uint8_t* weights, const float* inputs, size_t columns, float factor = 1) {
    float sum = 0;
    for (size_t i = 0; i < columns; ++i) sum = std::fma(inputs[i] * factor, weight(type, weights, i), sum);
    return sum;
}

float score(const AttentionTask& task, const Query& query, size_t index) {
    const uint8_t* key = task.keys.data + static_cast<size_t>(task.cells[index]) * task.keys.stride;
    const float plain = dot(task.keys.type, key, query.vector, task.keys.size, task.scale);
    const float bias = query.slope * static_cast<float>(query.rank(query.last - 1) - query.rank(index));
    if (task.soft_cap == 0) return plain - bias;
    const float e = exponential(std::fabs(plain) * (-2 / task.soft_cap));
    return std::copysign((1 - e) / (1 + e), plain) * task.soft_cap - bias;
}

// The softmax takes its maximum first, and values are added from the oldest to the newest. So the result depends on
// nothing but the cells that the query sees.
void attend_to_head(const AttentionTask& task, float* scores) {
    for (const Query& query : std::span(task.queries, task.query_count)) {
        float highest = std::max(kLowestScore, query.sink), parts[kSumLanes] = {};
        for (size_t index = query.first; index < query.last; ++index) {
            if (query.is_hole(index)) continue;
            scores[index] = score(task, query, index);
            highest = std::max(highest, scores[index]);
        }
        std::fill_n(query.output, task.values.size, 0.f);
        for (size_t index = query.first; index < query.last; ++index) {
            if (query.is_hole(index)) continue;
            const float share = exponential(scores[index] - highest);
            const uint8_t* value = task.values.data + static_cast<size_t>(task.cells[index]) * task.values.stride;
            parts[query.rank(index) % kSumLanes] += share;
            for (size_t i = 0; i < task.values.size; ++i) {
                query.output[i] = std::fma(share, weight(task.values.type, value, i), query.output[i]);
            }
        }
        // Adding halves pairs the same parts however they are rotated, so it does not matter where `first` fell.
        for (size_t width = kSumLanes / 2; width > 0; width /= 2) {
            for (size_t i = 0; i < width; ++i) parts[i] += parts[i + width];
        }
        const float total = parts[0] + exponential(query.sink - highest), inverse = total == 0 ? 0 : 1 / total;
        for (size_t i = 0; i < task.values.size; ++i) query.output[i] *= inverse;
    }
}

void attend(const AttentionTask& task, float* scores) {
    AttentionTask part = task;
    part.query_count /= task.heads;
    for (size_t head = 0; head < task.heads; ++head) {
        attend_to_head(part, scores);
        part.keys.data += task.key_head_stride;
        part.values.data += task.value_head_stride;
        part.queries += part.query_count;
    }
}

void advance(const StateStep& step) {
    for (size_t value = 0; value < step.width; ++value) {
        float known = 0, output = 0;
        for (size_t i = 0; i < step.keys; ++i) known = std::fma(step.key[i], step.from[i * step.width + value], known);
        const float delta = (step.corrects ? step.values[value] - step.decay * known : step.values[value]) * step.rate;
        for (size_t i = 0; i < step.keys; ++i) {
            const size_t at = i * step.width + value;
            step.to[at] = std::fma(step.key[i], delta, step.decay * step.from[at]);
            if (step.query) output = std::fma(step.query[i], step.to[at], output);
        }
        if (step.delta) step.delta[value] = delta;
        if (step.query) step.output[value] = output * step.scale;
    }
}

template <Type T, class Input>
void dot_row(int columns, float* output, size_t, const void* weights, size_t, const void* inputs, size_t, int) {
    *output =
        dot(T, static_cast<const uint8_t*>(weights), static_cast<const Input*>(inputs), static_cast<size_t>(columns));
}

template <Type T>
void quantise_row(const float* row, void* converted, int64_t columns) {
    quantise(T, row, static_cast<size_t>(columns) / kBlock, static_cast<Quantised*>(converted), 1);
}

void copy_row(const float* row, void* copy, int64_t columns) { std::copy_n(row, columns, static_cast<float*>(copy)); }

}  // namespace

const Kernels kKernels = {"scalar", quantise, nullptr, attend, advance, kRowMath};

RowKernels row_kernels(Type type, size_t columns) {
    return with_type(type, [&](auto tag) -> RowKernels {
        if constexpr (format(tag.value).quantised()) {
            return {quantise_row<tag.value>, dot_row<tag.value, Quantised>, columns / kBlock * sizeof(Quantised)};
        } else {
            return {copy_row, dot_row<tag.value, float>, columns * sizeof(float)};
        }
    });
}

float group_scale(Type type, const uint8_t* block, int scale) {
    return half(block_scale(type, block)) * codebook(type).unit * static_cast<float>(2 * scale + 1);
}

float weight(Type type, const uint8_t* row, size_t column) {
    if (type == Type::F32) return read<float>(row + 4 * column);
    if (type == Type::F16) return half(row + 2 * column);
    if (type == Type::BF16) return std::bit_cast<float>(uint32_t{read<uint16_t>(row + 2 * column)} << 16);
    const Weight parts = decode(type, row, column);
    return parts.scale * static_cast<float>(parts.scale_steps) * static_cast<float>(parts.code - format(type).zero) +
           parts.minimum * static_cast<float>(parts.minimum_steps);
}

}  // namespace echodraft::kernels::scalar
