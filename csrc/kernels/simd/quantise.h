// Turning rows of input into 8-bit codes.

// Returns twice the most that an octet of these 16 inputs has on one side of 0. See bounds_octets.
INLINE float octet_size(const float* inputs) {
    using Four = float __attribute__((vector_size(16)));
    using Bits = uint32_t __attribute__((vector_size(16)));
    Four sizes{}, sums{};
    UNROLLED for (size_t i = 0; i < 16; i += 4) {
        const Four four = load<Four>(inputs + i);
        sizes += (Four)((Bits)four & 0x7FFFFFFF);
        sums += four;
    }
    const auto size = [&](int i) { return sizes[i] + sizes[i + 1] + __builtin_fabsf(sums[i] + sums[i + 1]); };
    return size(0) > size(2) ? size(0) : size(2);
}

// The scales come first, in a loop of their own: within a block, each step waits on the one before.
void quantise(Type type, const float* row, size_t blocks, Quantised* output, size_t stride) {
    constexpr size_t kCount = kBlock / kLanes;
    const bool halved = format(type).group == kBlock / 2;
    const int factor = format(type).zero ? -format(type).zero : 1;
    const size_t sharing = has_whole_scales(type) ? kWholeParts : 1;
    float inverses[kPieceBlocks];
    for (size_t first = 0; first < blocks; first += sharing) {
        Floats sizes{};
        for (const float* at = row + first * kBlock; at < row + (first + sharing) * kBlock; at += kBlock) {
            UNROLLED for (size_t v = 0; v < kCount; ++v) {
                const Floats values = load<Floats>(at + v * kLanes);
                sizes = larger(sizes, larger(absolute(values), absolute(values + swap_pairs(values))));
            }
            for (size_t i = 0; bounds_quads(type) && i < kBlock / 2; i += kLanes) {
                const Floats early = load<Floats>(at + i), late = load<Floats>(at + i + kBlock / 2);
                const Floats size = absolute(early) + absolute(late), sum = early + late;
                sizes = larger(sizes, (size + swap_pairs(size) + absolute(sum + swap_pairs(sum))) * kQuadWeight);
            }
            for (size_t i = 0; bounds_octets(type) && i < kBlock; i += 16) {
                sizes = larger(sizes, splat(octet_size(at + i) * kOctetWeight));
            }
        }
        const float largest = largest_of(sizes), inverse = largest > kSmallestScaled ? 127 / largest : 0;
        for (size_t block = first; block < first + sharing; ++block) {
            output[block * stride].scale = largest * (1.f / 127);
            inverses[block] = inverse;
        }
    }
    for (size_t block = 0; block < blocks; ++block, row += kBlock) {
        Quantised& own = output[block * stride];
        Ints codes[kCount];
        UNROLLED for (size_t v = 0; v < kCount; ++v)
            codes[v] = round_to_ints(load<Floats>(row + v * kLanes) * inverses[block]);
        int halves[2];
        store_codes(codes, own.codes, halves);
        own.total = halves[0] + halves[1];
        if (has_whole_scales(type)) {
            const size_t j = block % kWholeParts;
            const auto put = [&](size_t size, size_t group, int sum) {
                Quantised& holder = output[(block - j + pair_of(group)) * stride];
                holder.pair_sums[size / kBlock][half_of(group)] = static_cast<int16_t>(sum);
            };
            put(kBlock / 2, 2 * j, halves[0]);
            put(kBlock / 2, 2 * j + 1, halves[1]);
            put(kBlock, j, own.total);
        } else if (halved) {
            own.offsets[0] = static_cast<float>(halves[0] * factor) * own.scale;
            own.offsets[1] = static_cast<float>(halves[1] * factor) * own.scale;
        } else {
            own.offsets[0] = static_cast<float>(own.total * factor) * own.scale;
        }
    }
}
