// Software prefetching, spread over the steps of a product. A burst of prefetches would stall the core.
#pragma once

#include <vector>

#include "cpu/vector.h"

namespace diffperf::DIFFPERF_TARGET {

// `address` is an integer because it may advance past the end of the buffer.
struct PrefetchCursor {
    std::uintptr_t address;
    Index step;

    DIFFPERF_INLINE void fetch() {
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
        address += step;
    }
};

class Prefetcher {
public:
    void clear() { runs_.clear(), bytes_ = 0, run_ = 0; }

    void add(const float* first, Index count) {
        const auto begin = reinterpret_cast<std::uintptr_t>(first), end = begin + count * sizeof(float);
        if (count <= 0) return;
        if (runs_.empty() || runs_.back().end != begin) runs_.push_back({begin, begin});
        runs_.back().end = end, bytes_ += end - begin;
    }

    // Spreads the queued bytes over `fetches` prefetches, of at most one cache line each.
    void set_prefetch_count(Index fetches) { step_ = min_index(ceil_div(bytes_, max_index(fetches, 1)), 64); }

    DIFFPERF_INLINE PrefetchCursor take(Index fetches) {
        if (run_ == runs_.size()) return {reinterpret_cast<std::uintptr_t>(this), 0};
        Run& run = runs_[run_];
        const PrefetchCursor next{run.begin, step_};
        run.begin += fetches * step_;
        run_ += run.begin >= run.end;
        return next;
    }

private:
    struct Run {
        std::uintptr_t begin, end;
    };
    std::vector<Run> runs_;
    size_t run_ = 0;
    Index bytes_ = 0, step_ = 0;
};

}  // namespace diffperf::DIFFPERF_TARGET
