// The extension module diffperf._cpu, which holds one build of the kernels for each instruction set.
#include <string>
#include <utility>

#include "bindings/attention.h"
#include "bindings/conv.h"
#include "bindings/losses.h"
#include "bindings/muon.h"
#include "bindings/norms.h"
#include "bindings/sets.h"

namespace diffperf {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

namespace {

// The builds that this processor can run, fastest first. The features are those that csrc/build.py turns on.
std::vector<std::pair<std::string, Kernels>> list_supported_builds() {
#if defined(__x86_64__)
    std::vector<std::pair<std::string, Kernels>> builds;
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        builds.emplace_back("avx512", avx512::kernels);
    }
    if (has_avx2) builds.emplace_back("avx2", avx2::kernels);
    builds.emplace_back("baseline", baseline::kernels);
    return builds;
#elif defined(__aarch64__)
    return {{"neon", baseline::kernels}};  // every 64-bit Arm processor has it
#else
    return {{"baseline", baseline::kernels}};
#endif
}

}  // namespace
}  // namespace diffperf

PYBIND11_MODULE(_cpu, module) {
    using namespace diffperf::bindings;
    auto kernels = bind_kernels(module);
    bind_losses(kernels, WithoutGil());
    bind_sets(kernels, WithoutGil());
    bind_norms(kernels);
    bind_conv(kernels);
    bind_attention(kernels);
    bind_muon(kernels);
    module.def("runnable_builds", &diffperf::list_supported_builds);
}
