// Parallel loops. They use the OpenMP runtime that torch has loaded, so torch.set_num_threads applies.
#pragma once

#include <omp.h>

#include <atomic>
#include <new>

#include "cpu/vector.h"

namespace diffperf::DIFFPERF_TARGET {

// Uninitialised and aligned, so that pages that are never needed are never touched.
template <class T>
class Buffer {
public:
    explicit Buffer(Index count) : data_(static_cast<T*>(operator new(count * sizeof(T), kAlignment))) {}
    Buffer(const Buffer&) = delete;
    ~Buffer() { operator delete(data_, kAlignment); }
    operator T*() const { return data_; }

private:
    static constexpr std::align_val_t kAlignment{64};
    T* data_;
};

// Static scheduling: each thread runs `work(begin, end)` on one range of jobs. `elements` is the total problem size.
template <class Work>
void parallel_for_ranges(Index jobs, Index elements, Work work) {
    constexpr Index kMinParallelElements = 16384;
    std::atomic<bool> out_of_memory{false};
#pragma omp parallel if (jobs > 1 && elements >= kMinParallelElements)
    {
        const Index thread = omp_get_thread_num(), threads = omp_get_num_threads();
        const Index begin = jobs * thread / threads, end = jobs * (thread + 1) / threads;
        try {
            if (begin < end) work(begin, end);
        } catch (const std::bad_alloc&) {
            out_of_memory = true;  // an exception may not leave the parallel region
        }
    }
    if (out_of_memory) throw std::bad_alloc();
}

class JobQueue {
public:
    const Index count;

    explicit JobQueue(Index count) : count(count) {}

    // The next job, or `count` once all are taken.
    Index take() { return min_index(next_.fetch_add(1, std::memory_order_relaxed), count); }

private:
    std::atomic<Index> next_{0};
};

// Dynamic scheduling: each thread runs `work(queue)` and takes jobs from it, so a slow core does not delay the others.
template <class Work>
void parallel_for_queue(Index jobs, Index elements, Work work) {
    JobQueue queue(jobs);
    parallel_for_ranges(jobs, elements, [&](Index, Index) { work(queue); });
}

}  // namespace diffperf::DIFFPERF_TARGET
