// Each kernel as a share of the limit that binds it: the machine's memory bandwidth, or its bare arithmetic. x86 only.
// Usage: limits [--smoke] THREADS [INSTRUCTION_SET [TYPE...]]
// With --smoke it uses too little memory to measure anything, or to hold a layer of attention.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>

#include "cases.h"
#include "memory.h"

using namespace echodraft::kernels;

namespace {

constexpr size_t kColumns = 2560, kRounds = 5;
size_t threads;
size_t memory_bytes = 512 << 20;  // far more than the processor's caches hold
size_t peak_steps = 4'000'000;

// The clock starts once all threads are running side by side, since a new one may first wait on its maker's core.
double seconds(const std::function<void(Worker)>& work) {
    using Clock = std::chrono::steady_clock;
    std::atomic<size_t> turns = 0;
    std::vector<Clock::time_point> starts(threads), ends(threads);
    const auto run = [&](size_t index) {
        for (size_t turn = index; turn < 50 * threads; turn += threads) {
            while (turns != turn) continue;
            ++turns;
        }
        starts[index] = Clock::now();
        work({index, threads});
        ends[index] = Clock::now();
    };
    std::vector<std::thread> others;
    for (size_t index = 1; index < threads; ++index) others.emplace_back(run, index);
    run(0);
    for (std::thread& other : others) other.join();
    return std::chrono::duration<double>(std::ranges::max(ends) - std::ranges::min(starts)).count();
}

double median(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

// A plain loop, which touches one word of each cache line. `Locality` is the prefetch's, or -1 for none.
template <int Locality>
void read_lines(const uint8_t* first, size_t length, size_t streams, size_t distance) {
    for (size_t at = 0; at < length; at += kCacheLine) {
        for (const uint8_t* line = first + at; line < first + streams * length; line += length) {
            if constexpr (Locality >= 0) __builtin_prefetch(line + distance, 0, Locality);
            *static_cast<const volatile uint8_t*>(line);
        }
    }
}

struct Loop {
    void (*read)(const uint8_t*, size_t, size_t, size_t);
    size_t streams, distance;
};

double bytes_a_second(const Loop& loop, const uint8_t* memory) {
    // Streams that were a power of two apart would compete for the same sets of the cache, and banks of memory.
    const size_t length = (memory_bytes / threads / loop.streams / 4096 - 3) * 4096 + 13 * kCacheLine;
    const double taken = seconds([&](Worker worker) {
        loop.read(memory + worker.index * loop.streams * length, length, loop.streams, loop.distance);
    });
    return static_cast<double>(length * loop.streams * threads) / taken;
}

// Returns the candidate with the best median speed. They take turns, since a shared machine's speed drifts.
template <class Candidate, class Speed>
Candidate fastest(const std::vector<Candidate>& candidates, Speed&& speed) {
    std::vector<std::vector<double>> speeds(candidates.size());
    for (size_t round = 0; round < 3; ++round) {
        for (size_t at = 0; at < candidates.size(); ++at) speeds[at].push_back(speed(candidates[at]));
    }
    return candidates[static_cast<size_t>(std::ranges::max_element(speeds, {}, median) - speeds.begin())];
}

// Bytes a second, by the best of the plain loops.
double bandwidth(const uint8_t* memory) {
    static const Loop best = [&] {
        std::vector<Loop> loops;
        for (const size_t streams : {1u, 2u, 4u, 8u}) {
            loops.push_back({read_lines<-1>, streams, 0});
            for (const auto read : {read_lines<0>, read_lines<2>, read_lines<3>}) {
                for (const size_t distance : {1024u, 2048u, 4096u, 8192u, 16384u})
                    loops.push_back({read, streams, distance});
            }
        }
        return fastest(loops, [&](const Loop& loop) { return bytes_a_second(loop, memory); });
    }();
    return bytes_a_second(best, memory);
}

// Multiply-adds a second from twelve independent copies of `STEP`, with nothing read from memory.
#define PEAK(STEP, PRODUCTS)                                                                                    \
    (static_cast<double>(threads * 12 * peak_steps) * (PRODUCTS) / seconds([](Worker) {                         \
         asm volatile("vzeroall");                                                                              \
         for (size_t step = 0, steps = peak_steps; step < steps; ++step) {                                      \
             asm volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" STEP "\n.endr" ::                                \
                              : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", \
                                "xmm10", "xmm11", "xmm13");                                                     \
         }                                                                                                      \
         asm volatile("vzeroupper");                                                                            \
     }))
#define PAIRS(R) "vpmaddubsw %%" R "14, %%" R "15, %%" R "13\n"
#define PEAK_OF(R, LANES, VEX)                                                                                        \
    if (!format(type).quantised()) return PEAK("vfmadd231ps %%" R "14, %%" R "15, %%" R "\\n", LANES);                \
    if (name.ends_with("vnni")) return PEAK(VEX "vpdpbusd %%" R "14, %%" R "15, %%" R "\\n", 4 * LANES);              \
    if (format(type).largest_code < 128) return PEAK(PAIRS(R) "vpaddw %%" R "13, %%" R "\\n, %%" R "\\n", 4 * LANES); \
    return PEAK(PAIRS(R) "vpmaddwd %%" R "14, %%" R "13, %%" R "13\nvpaddd %%" R "13, %%" R "\\n, %%" R "\\n",        \
                4 * LANES);

double arithmetic(const std::string& name, Type type) {
    if (name.starts_with("avx512")) {
        PEAK_OF("zmm", 16, "")
    }
    PEAK_OF("ymm", 8, "%{vex%} ")
}

struct Work {
    double bytes, products;
    std::function<double()> time;
};

// The limits are measured again beside every run, since a shared machine's speed drifts.
void print_share(const Kernels& kernels, Type type, const uint8_t* memory, const Work& work) {
    std::vector<double> of_memory, of_arithmetic;
    for (size_t round = 0; round < kRounds; ++round) {
        const double read = work.bytes / bandwidth(memory);
        const double taken = work.time();
        of_memory.push_back(read / taken);
        of_arithmetic.push_back(work.products / arithmetic(kernels.name, type) / taken);
    }
    const double memory_share = median(of_memory);
    const double arithmetic_share = median(of_arithmetic);
    const char* limit = memory_share > arithmetic_share ? "M" : "A";
    std::printf(" %.0f%% %s |", 100 * std::max(memory_share, arithmetic_share), limit);
    std::fflush(stdout);
}

double time_job(Job& job) {
    static Pages scratch(256 << 20);
    return seconds([&](Worker worker) { job.run(worker, scratch.data()); });
}

void fill(Random& random, Type type, uint8_t* memory, bool packed) {
    std::vector<uint8_t> rows = random_weights(random, type, kColumns * kPanel);
    if (type == Type::MXFP4) {  // the tests' exponents include subnormal ones, which are slow and which models lack
        for (size_t at = 0; at < rows.size(); at += format(type).bytes) rows[at] = std::max<uint8_t>(rows[at], 120);
    }
    std::vector<uint8_t> panel = rows;
    if (packed) pack_panel(type, rows.data(), kPanel, kColumns, panel.data());
    for (size_t at = 0; at + panel.size() <= memory_bytes; at += panel.size()) std::ranges::copy(panel, memory + at);
}

void print_matmul(const Kernels& kernels, Type type, const uint8_t* memory, size_t rows) {
    Random random(0);
    const size_t panel_bytes = format(type).row_bytes(kColumns) * kPanel;
    const size_t panels = memory_bytes / panel_bytes / ceil_div(rows, 16);
    const std::vector<float> inputs = random_floats(random, rows * kColumns);
    std::vector<float> result(rows * panels * kPanel);
    const std::unique_ptr<Matmul> matmul =
        plain_matmul(kernels, {memory, true, type, panels * kPanel, panel_bytes, 0}, kColumns,
                     Rows::matrix(inputs.data(), rows, kColumns * sizeof(float)),
                     Rows::matrix(result.data(), rows, panels * kPanel * sizeof(float)), threads);
    const auto time_with = [&](const Prefetch& prefetch) {
        matmul->bind({prefetch, prefetch});
        return time_job(*matmul);
    };
    // As on a machine's first load, the way to prefetch is chosen by timing.
    std::vector<Prefetch> ways;
    for (const size_t streams : {1u, 2u, 4u}) {
        for (const CacheLevel level : {CacheLevel::kNonTemporal, CacheLevel::kFirst, CacheLevel::kSecond}) {
            for (const size_t distance : {1536u, 3072u, 8192u}) ways.push_back({streams, distance, level});
        }
    }
    const Prefetch best =
        rows > 4 ? Prefetch{} : fastest(ways, [&](const Prefetch& way) { return 1 / time_with(way); });
    const auto time = [&] { return time_with(best); };
    print_share(kernels, type, memory, {double(panels * panel_bytes), double(result.size() * kColumns), time});
}

// Layers of 32 heads of 128 in groups of 4, at 4,096 tokens.
void print_attention(const Kernels& kernels, const uint8_t* memory, size_t rows) {
    constexpr size_t kCells = 4096, kSize = 128, kHeads = 32, kCacheHeads = 8, kStride = 2 * kSize * kCacheHeads;
    Random random(0);
    const size_t layers = memory_bytes / (2 * kCells * kStride) / ceil_div(rows, 8);
    const std::vector<float> queries = random_floats(random, rows * kHeads * kSize);
    std::vector<float> output(queries.size());
    Visibility visibility{{{0, rows, {}}}, std::vector<Visibility::Run>(rows, {0, kCells})};
    for (int32_t cell = 0; cell < int32_t{kCells}; ++cell) visibility.sequences[0].cells.push_back(cell);
    const auto time = [&] {
        double total = 0;
        for (const uint8_t* keys = memory; keys < memory + layers * 2 * kCells * kStride;
             keys += 2 * kCells * kStride) {
            const AttentionLayer layer{reinterpret_cast<const uint8_t*>(queries.data()),
                                       kHeads,
                                       rows,
                                       4 * kSize,
                                       4 * kSize * kHeads,
                                       0,
                                       {Type::F16, keys, kStride, kSize},
                                       {Type::F16, keys + kCells * kStride, kStride, kSize},
                                       kCacheHeads,
                                       2 * kSize,
                                       2 * kSize,
                                       0.1f,
                                       0,
                                       0,
                                       nullptr,
                                       output.data()};
            Attention attention(kernels, layer, visibility, threads);
            total += time_job(attention);
        }
        return total;
    };
    print_share(kernels, Type::F32, memory,
                {double(layers * 2 * kCells * kStride), double(layers * 2 * kCells * queries.size()), time});
}

}  // namespace

int main(int count, char** arguments) {
    if (count > 1 && !std::strcmp(arguments[1], "--smoke")) {
        memory_bytes = 1 << 20;
        peak_steps = 1000;
        --count;
        ++arguments;
    }
    threads = std::stoul(count > 1 ? arguments[1] : "1");
    const Kernels* kernels = supported_kernels().back();
    for (const Kernels* other : supported_kernels().subspan(1)) {
        if (count > 2 && !std::strcmp(arguments[2], other->name)) kernels = other;
    }
    const auto wanted = [&](const std::string& name) {
        return count < 4 || std::count(arguments + 3, arguments + count, name);
    };
    const Pages memory(memory_bytes);
    std::memset(memory.data(), 1, memory_bytes);
    std::printf(
        "%s, %zu threads: %.1f GB/s; billions of multiply-adds a second: %.0f of 8 bits, %.0f of fewer, %.0f of "
        "floats\n",
        kernels->name, threads, bandwidth(memory.data()) / 1e9, arithmetic(kernels->name, Type::Q8_0) / 1e9,
        arithmetic(kernels->name, Type::Q4_0) / 1e9, arithmetic(kernels->name, Type::F32) / 1e9);
    std::printf("\n| Rows | 1 | 4 | 8 | 16 | 256 |\n|---|---|---|---|---|---|\n");
    Random random(0);
    invent_codebooks(random);
    for (size_t index = 0; index <= kTypes; ++index) {
        const bool attention = index == kTypes;
        const Type type = attention ? Type::F16 : static_cast<Type>(index);
        const char* name = attention ? "attention" : format(type).name;
        if (!wanted(name)) continue;
        fill(random, type, memory.data(), !attention);
        std::printf("| %s |", name);
        for (const size_t rows : {1u, 4u, 8u, 16u, 256u}) {
            if (attention) {
                print_attention(*kernels, memory.data(), rows);
            } else {
                print_matmul(*kernels, type, memory.data(), rows);
            }
        }
        std::printf("\n");
    }
}
