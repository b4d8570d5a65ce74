// A large output is usually newly mapped memory, and its page faults can cost several times the kernel itself.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

// Asks Linux to back an output with huge pages, as NumPy does for its arrays. Only a hint, so it may fail.
inline void advise_huge_pages([[maybe_unused]] const Array& output, [[maybe_unused]] Index count) {
#ifdef MADV_HUGEPAGE
    const Index bytes = count * (output.dtype == DType::float64 ? 8 : output.dtype == DType::float32 ? 4 : 2);
    if (!output.data || bytes < (4 << 20)) return;
    const Index page = sysconf(_SC_PAGESIZE), skipped = -reinterpret_cast<std::uintptr_t>(output.data) % page;
    madvise(static_cast<char*>(output.data) + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#endif
}

}  // namespace diffperf::DIFFPERF_TARGET
