// One row of a recurrent layer on one strip of a head's state. recurrence.h draws the layout.

template <size_t Width>
INLINE void advance_strip(const StateStep& step) {
    constexpr size_t kCount = Width / kLanes;
    const float *const from = step.from, *const key = step.key, *const query = step.query;
    float* const to = step.to;
    const size_t keys = step.keys;
    const Floats decay = splat(step.decay);
    Floats delta[kCount], sums[kCount] = {};
    if (step.corrects) {
        for (size_t i = 0; i < keys; ++i) {
            UNROLLED for (size_t v = 0; v < kCount; ++v)
                sums[v] = fma(splat(key[i]), load<Floats>(from + i * Width + v * kLanes), sums[v]);
        }
    }
    UNROLLED for (size_t v = 0; v < kCount; ++v) {
        delta[v] = load<Floats>(step.values + v * kLanes);
        delta[v] = (step.corrects ? delta[v] - decay * sums[v] : delta[v]) * step.rate;
        if (step.delta) store(step.delta + v * kLanes, delta[v]);
        sums[v] = Floats{};
    }
    const auto update = [&](size_t i, size_t v) {
        const size_t at = i * Width + v * kLanes;
        const Floats state = fma(splat(key[i]), delta[v], decay * load<Floats>(from + at));
        store(to + at, state);
        return state;
    };
    if (!query) {
        for (size_t i = 0; i < keys; ++i) UNROLLED
            for (size_t v = 0; v < kCount; ++v) update(i, v);
        return;
    }
    const auto* later = reinterpret_cast<const uint8_t*>(step.later ? step.later : to);
    for (size_t i = 0; i < keys; ++i) {
        const Floats weight = splat(query[i]);
        prefetch<Width * sizeof(float), CacheLevel::kSecond>(later, i * Width * sizeof(float));
        UNROLLED for (size_t v = 0; v < kCount; ++v)
            sums[v] = fma(weight, update(i, v), sums[v]);
    }
    UNROLLED for (size_t v = 0; v < kCount; ++v)
        store(step.output + v * kLanes, sums[v] * step.scale);
}

void advance(const StateStep& step) {
    if (step.width == kStrip) return advance_strip<kStrip>(step);
    step.width == kStrip / 2 ? advance_strip<kStrip / 2>(step) : scalar::kKernels.advance(step);
}
